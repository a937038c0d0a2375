"""Builds C against exported objects with no libc, and runs it: natively, or under qemu-user."""

import shutil
import subprocess

import pytest

from icosa.backends.targets import host_targets

FLAGS = {
    "rv32i": "--target=riscv32-unknown-elf -march=rv32i -mabi=ilp32 -mno-relax",
    "aarch64": "--target=aarch64-linux-gnu",
}
EMULATORS = {"rv32i": "qemu-riscv32 -cpu rv32,m=false,a=false,f=false,d=false,c=false", "aarch64": "qemu-aarch64"}
PRELUDE = r"""
#include <stdint.h>
static long sys(long n, long a, long b, long c) {
#if defined(__riscv)
    register long N __asm__("a7") = n, A __asm__("a0") = a, B __asm__("a1") = b, C __asm__("a2") = c;
    __asm__ volatile("ecall" : "+r"(A) : "r"(N), "r"(B), "r"(C) : "memory");
#elif defined(__aarch64__)
    register long N __asm__("x8") = n, A __asm__("x0") = a, B __asm__("x1") = b, C __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(A) : "r"(N), "r"(B), "r"(C) : "memory");
#else
    long A = n == 93 ? 60 : n - 63;
    __asm__ volatile("syscall" : "+a"(A) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
#endif
    return A;
}
#define GET(x) (sys(63, 0, (long)&(x), sizeof(x)) == sizeof(x))
#define PUT(x) sys(64, 1, (long)&(x), sizeof(x))
int work(void);
void _start(void) { sys(93, work(), 0, 0); }
"""


def need(target):
    tools = ["clang", "ld.lld", "size", *EMULATORS.get(target, "").split()[:1]]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"it needs {' and '.join(missing)}, from Debian's clang, lld and qemu-user")
    if target not in EMULATORS and target not in [x.name for x in host_targets()]:
        pytest.skip(f"this CPU cannot run {target}")


def run(folder, target, source, given=b""):
    """What `int work(void)` writes, linked with every object in the folder."""
    (folder / "main.c").write_text(PRELUDE + source)
    (folder / "given").write_bytes(given)
    flags = f"{FLAGS.get(target, '-mstackrealign')} -O1 -Wall -Werror -static -ffreestanding -nostdlib -fuse-ld=lld"
    subprocess.run(["clang", *flags.split(), "main.c", *folder.glob("*.o"), "-o", "main"], cwd=folder, check=True)
    with (folder / "given").open("rb") as file:
        command = [*EMULATORS.get(target, "").split(), folder / "main"]
        return subprocess.run(command, stdin=file, stdout=subprocess.PIPE, check=True).stdout
