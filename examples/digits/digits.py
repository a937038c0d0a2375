"""From a dense model to a lawful one, on scikit-learn's handwritten digits: lint, route, fine-tune, compile.

The images are the UCI data set of optical digits, by E. Alpaydin and C. Kaynak.
"""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import icosa
from icosa import nn

STEPS, BATCH = 2000, 128


def fit(model: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor) -> None:
    """The snap comes in over the second half. It leaves a model with no quaternion map alone."""
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for step in range(STEPS):
        if step >= STEPS // 2 and step % 4 == 0:
            nn.snap_weights(model, min(1, 4 * step / STEPS - 2))
        rows = torch.randint(len(x), (BATCH,))
        optimiser.zero_grad()
        nn.log_score(model(x[rows] + 0.15 * torch.randn(BATCH, 64)) + 1e-12, labels[rows]).backward()
        optimiser.step()
        schedule.step()
    nn.harden(model)


def main() -> tuple[float, float]:
    """The dense model's accuracy, and the served one's."""
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.3, random_state=0, stratify=labels)
    x, held_out, labels, answers = map(torch.from_numpy, parts)
    dense = torch.nn.Sequential(
        *(layer for width in (64, 256) for layer in (torch.nn.Linear(width, 256), torch.nn.GELU())),
        torch.nn.Linear(256, 10),
        torch.nn.Softmax(-1),
    )
    fit(dense, x, labels)
    accuracy = float((dense(held_out).argmax(-1) == answers).double().mean())
    print(f"The dense model gets {accuracy:.2%} right, and is refused:\n\n{icosa.lint(dense, held_out)}\n")

    routed = nn.route(dense, keep=1 / 4, swap_activations=True)
    fit(routed, x, labels)
    with tempfile.TemporaryDirectory() as folder:
        sheet, data = Path(folder, "sheet.toml"), {"input": held_out, "labels": answers}
        icosa.draft_sheet(routed, sheet, held_out, data=data)
        report = icosa.compile(routed, Path(folder, "digits.icosa"), held_out, sheet=sheet, data=data)
    served = report.manifest["export_gap"]["top1"]["after"]
    print(f"Routed and fine-tuned, it compiles:\n\n{report}\n\nThe served model gets {served:.2%} right.")
    return accuracy, served


if __name__ == "__main__":
    main()
