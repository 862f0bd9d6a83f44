/* The few registers of the Corstone-300 and its Cortex-M55 that this port uses. Addresses are the
 * secure ones, because the core starts in the secure state and stays there. */
#ifndef CORSTONE300_H
#define CORSTONE300_H

#include <stdint.h>

#ifndef NPU_BASE
#define NPU_BASE 0x58102000u
#endif
#define NPU_IRQ 56
#define DDR_BASE 0x60000000u
#define UART_BASE 0x59303000u
#define UART_CLOCK_HZ 25000000u
#ifndef UART_BAUD
#define UART_BAUD 115200u
#endif

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define NVIC_SET_ENABLE(word) REGISTER(0xE000E100u + 4 * (word))
#define VECTOR_TABLE REGISTER(0xE000ED08u)              /* VTOR */
#define CONFIGURATION REGISTER(0xE000ED14u)             /* CCR */
#define CACHE_SIZE REGISTER(0xE000ED80u)                /* CCSIDR */
#define CACHE_SELECTION REGISTER(0xE000ED84u)           /* CSSELR */
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88u)        /* CPACR */
#define INVALIDATE_INSTRUCTIONS REGISTER(0xE000EF50u)   /* ICIALLU */
#define INVALIDATE_LINE REGISTER(0xE000EF60u)           /* DCISW */
#define CLEAN_AND_INVALIDATE_LINE REGISTER(0xE000EF74u) /* DCCISW */

static inline void barrier(void) { __asm__ volatile("dsb\n\tisb" ::: "memory"); }

/* Applies one of the operations above to every set and way of the data cache. */
static inline void for_each_cache_line(volatile uint32_t *operation) {
    CACHE_SELECTION = 0;
    barrier();
    const uint32_t last_set = CACHE_SIZE >> 13 & 0x7FFF, last_way = CACHE_SIZE >> 3 & 0x3FF;
    for (uint32_t set = 0; set <= last_set; set++)
        for (uint32_t way = 0; way <= last_way; way++) *operation = way << 30 | set << 5;
    barrier();
}

void npu_interrupt(void);

#endif
