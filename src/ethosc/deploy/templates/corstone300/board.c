/* The port to Arm's Corstone-300. To port to another board, copy this file and change it. */
#include "board.h"

#include "corstone300.h"
#include "ethosu_driver.h"

#define UART_DATA REGISTER(UART_BASE + 0x00)
#define UART_STATE REGISTER(UART_BASE + 0x04)
#define UART_CONTROL REGISTER(UART_BASE + 0x08)
#define UART_DIVIDER REGISTER(UART_BASE + 0x10)
enum { UART_TRANSMIT = 1, UART_RECEIVE = 2 }; /* The bits of both STATE and CONTROL. */

static struct ethosu_driver driver;

void npu_interrupt(void) { ethosu_irq_handler(&driver); }

int board_init(void *fast_memory, size_t fast_memory_size) {
    UART_DIVIDER = UART_CLOCK_HZ / UART_BAUD;
    UART_CONTROL = UART_TRANSMIT | UART_RECEIVE;
    /* The core runs secure and privileged, and so does the NPU. */
    const int status = ethosu_init(&driver, (void *)NPU_BASE, fast_memory, fast_memory_size, 1, 1);
    if (status == 0) NVIC_SET_ENABLE(NPU_IRQ / 32) = 1u << NPU_IRQ % 32;
    return status;
}

int board_read(void) { return UART_STATE & UART_RECEIVE ? (int)(UART_DATA & 0xFF) : -1; }

void board_write(uint8_t byte) {
    while (UART_STATE & UART_TRANSMIT) {}
    UART_DATA = byte;
}

/* The bus port for the commands (region -1) and for each region. 0 and 1 mean the SRAM port, and
 * 2 and 3 the other. firmware.ld places the regions as the model's memory mode says. */
unsigned int ethosu_config_select(uint64_t address, int region) {
    if (address >= DDR_BASE) return region < 0 ? 2 : 3;
    return region <= 0 ? 1 : 0;
}

/* The driver calls one hook before a run and one after it. Their parameters changed in 2025, so
 * these take none and act on the whole cache, which suits every version of the driver. */
void before_run(void) __asm__("ethosu_flush_dcache");
void after_run(void) __asm__("ethosu_invalidate_dcache");
void before_run(void) { for_each_cache_line(&CLEAN_AND_INVALIDATE_LINE); }
void after_run(void) { for_each_cache_line(&CLEAN_AND_INVALIDATE_LINE); }
