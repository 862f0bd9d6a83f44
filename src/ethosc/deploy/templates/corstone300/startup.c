/* From reset to main() on the Corstone-300. A vendor's SDK has its own. */
#include <string.h>

#include "corstone300.h"

/* firmware.ld defines these. */
extern uint8_t data_load[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];
extern void (*constructors_start[])(void), (*constructors_end[])(void);

int main(void);
void Reset_Handler(void);

/* After a fault the firmware stops here, where a debugger finds it. */
static void halt(void) {
    for (;;) __asm__ volatile("wfi");
}

void SysTick_Handler(void) __attribute__((weak, alias("halt")));

static const struct {
    void *stack;
    void (*exceptions[15])(void);
    void (*interrupts[NPU_IRQ + 1])(void);
} vectors __attribute__((section(".vectors"), used)) = {
    stack_top,
    {Reset_Handler, halt, halt, halt, halt, halt, halt, 0, 0, 0, halt, halt, 0, halt, SysTick_Handler},
    {[NPU_IRQ] = npu_interrupt},
};

static __attribute__((noinline)) void start(void) {
    for_each_cache_line(&INVALIDATE_LINE);
    INVALIDATE_INSTRUCTIONS = 0;
    barrier();
    CONFIGURATION |= 1u << 16 | 1u << 17 | 1u << 19; /* Both caches, and the loop and branch cache. */
    barrier();
    memcpy(data_start, data_load, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    for (void (**each)(void) = constructors_start; each < constructors_end; each++) (*each)();
    main();
}

/* The FPU and the vector unit are off at reset, so this function must use neither. */
__attribute__((target("general-regs-only"))) void Reset_Handler(void) {
    VECTOR_TABLE = (uintptr_t)&vectors;
    COPROCESSOR_ACCESS |= 0xFu << 20;
    __asm__ volatile("dsb\n\tisb" ::: "memory");
    start();
    halt();
}
