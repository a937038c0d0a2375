# Needs clang, lld and qemu-user.    make ARTIFACT=bytelm.icosa [TARGET=aarch64]
ARTIFACT ?= ../../build/bytelm.icosa
TARGET ?= rv32i
OUT ?= ../../build/embedded/$(TARGET)
ICOSA ?= icosa

FLAGS.rv32i := --target=riscv32-unknown-elf -march=rv32i -mabi=ilp32 -mno-relax
FLAGS.aarch64 := --target=aarch64-linux-gnu -static
QEMU.rv32i := qemu-riscv32 -cpu rv32,m=false,a=false,f=false,d=false,c=false
QEMU.aarch64 := qemu-aarch64

.PHONY: run
run: $(OUT)/program
	$(QEMU.$(TARGET)) $<

$(OUT)/program: main.c $(OUT)/bytelm.o
	clang $(FLAGS.$(TARGET)) -O2 -Wall -ffreestanding -nostdlib -fuse-ld=lld -I $(OUT) $^ -o $@

$(OUT)/bytelm.o: $(ARTIFACT)
	mkdir -p $(OUT)
	$(ICOSA) export $< --to object --target $(TARGET) -o $@ >&2
