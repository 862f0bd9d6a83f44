/* All that the validation firmware needs from a board. A port is one file that defines these three
 * functions, and the driver's hooks for the data cache and the bus ports if the SDK has not. */
#ifndef ETHOSC_BOARD_H
#define ETHOSC_BOARD_H

#include <stddef.h>
#include <stdint.h>

/* Sets up the serial line, calls ethosu_init with this fast memory, and routes the NPU's interrupt
 * to ethosu_irq_handler. Returns what ethosu_init returned. */
int board_init(void *fast_memory, size_t fast_memory_size);

/* The next byte from the host, or -1 if none has arrived. It must not block. */
int board_read(void);

/* Sends one byte to the host, unchanged. */
void board_write(uint8_t byte);

#endif
