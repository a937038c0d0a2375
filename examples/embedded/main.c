/* Generates the example's text with no libc, no multiplier and no floats. The Makefile beside it builds and runs it.
 * Only `put` and `_start` know of Linux: on a board, they would write to a UART and be called from reset. */
#include "bytelm.h"

#define PROMPT "def parse("
enum { GIVEN = sizeof PROMPT - 1, COUNT = 200, SEED = 1, WRITE = 64, EXIT = 93 };

static long system_call(long number, long a, long b, long c) {
#if defined(__riscv)
    register long n __asm__("a7") = number, x __asm__("a0") = a, y __asm__("a1") = b, z __asm__("a2") = c;
    __asm__ volatile("ecall" : "+r"(x) : "r"(n), "r"(y), "r"(z) : "memory");
#else
    register long n __asm__("x8") = number, x __asm__("x0") = a, y __asm__("x1") = b, z __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x) : "r"(n), "r"(y), "r"(z) : "memory");
#endif
    return x;
}

static void put(char byte) { system_call(WRITE, 1, (long)&byte, 1); }

static bytelm_state state;
static bytelm_work work;
static int32_t tokens[GIVEN + COUNT];

void _start(void) {
    for (int i = 0; i < GIVEN; i++) tokens[i] = PROMPT[i];
    bytelm_init(&state, SEED);
    int failed = bytelm_generate(&state, &work, tokens, GIVEN, COUNT, 1);
    for (int i = 0; i < GIVEN + COUNT && !failed; i++) put((char)tokens[i]);
    put('\n');
    system_call(EXIT, failed, 0, 0);
}
