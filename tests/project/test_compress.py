"""The example compressor: any bytes come back, on any target, and a wrong or damaged file is refused."""

import sys

import compress
import numpy as np
import pytest
from range_coder import Decoder, Encoder
from text_models import bigram, write_tokenizer

from icosa.backends.targets import host_targets

CONTENTS = [b"", b"\0", "é😀 plain </s> text\r\n".encode() * 5, b"caf\xe9 au lait, \xff\xfe" + b"and more text " * 5]


def test_the_range_coder_is_exact_and_wastes_at_most_two_bytes(rng):
    for _ in range(300):
        frequencies = 1 << rng.integers(rng.choice([2, 45]), size=(rng.integers(40), 3))
        sums, symbols = np.pad(frequencies, ((0, 0), (1, 0))).cumsum(1), rng.integers(3, size=len(frequencies))
        encoder = Encoder()
        for row, symbol in zip(sums, symbols, strict=True):
            encoder.write(row, symbol)
        decoder = Decoder(code := encoder.finish())
        assert [decoder.read(row) for row in sums] == symbols.tolist()
        assert 8 * len(code) <= 16 - np.log2(frequencies[np.arange(len(sums)), symbols] / sums[:, -1]).sum()


@pytest.fixture(scope="module")
def with_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compress")
    write_tokenizer(folder)
    return bigram(folder, np.random.default_rng(0).normal(size=(258, 258)) * 9)


def test_a_file_packed_on_one_target_unpacks_on_another(small_lm, with_tokenizer, rng):
    for artifact in (small_lm / "model.icosa", with_tokenizer):
        packer, unpacker = compress.Model(artifact), compress.Model(artifact, target=host_targets()[-1].name)
        for content in (*CONTENTS, rng.bytes(300)):
            assert compress.unpack(unpacker, compress.pack(packer, content)) == content
        assert compress.unpack(compress.Model(artifact, backend="reference"), compress.pack(packer, b"ab")) == b"ab"


def test_a_likely_file_takes_few_bytes(small_lm):
    model = compress.Model(small_lm / "model.icosa")
    likeliest = bytes(model.session.generate([0], 400))
    assert len(compress.pack(model, likeliest)) < len(compress.pack(model, likeliest[::-1])) * 0.8


def test_a_wrong_or_damaged_file_is_one_error_and_writes_nothing(
    small_lm, with_tokenizer, tmp_path, monkeypatch, capsys
):
    packed = compress.pack(compress.Model(with_tokenizer), CONTENTS[2])
    cases = [
        (small_lm / "model.icosa", packed, "another artifact"),
        (with_tokenizer, packed[:-1], "damaged"),
        (with_tokenizer, packed[:10] + b"1234" + packed[14:], "does not unpack to"),
        (with_tokenizer, CONTENTS[2], "not a packed file"),
    ]
    for artifact, content, message in cases:
        (tmp_path / "packed").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["", "unpack", *map(str, (artifact, tmp_path / "packed", tmp_path / "out"))])
        with pytest.raises(SystemExit, match="2"):
            compress.main()
        assert message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
