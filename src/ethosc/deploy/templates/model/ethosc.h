/* What every model from ethosc shares: status codes, tensors, and helpers for the steps before and
 * after a run. Nothing here allocates memory, and the linker drops what you do not call. */
#ifndef ETHOSC_H
#define ETHOSC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum ethosc_status {
    ETHOSC_OK = 0,
    ETHOSC_BUSY = 1,            /* The NPU is still running. */
    ETHOSC_RUN_FAILED = -1,     /* The driver, the NPU or a CPU operator reported an error. */
    ETHOSC_OUT_OF_ORDER = -2,   /* A call before init, a wait before start, or a second start. */
    ETHOSC_DAMAGED = -3,        /* The model's data does not match its checksum. */
    ETHOSC_DIFFERS = -4,        /* The self-test's outputs are not the simulator's. */
    ETHOSC_NO_FAST_MEMORY = -5, /* ethosu_init was given less than the model's FAST_SCRATCH_SIZE. */
    ETHOSC_NOT_LOADED = -6      /* TFLite Micro could not prepare the model. */
};

enum ethosc_type {
    ETHOSC_INT8,
    ETHOSC_UINT8,
    ETHOSC_INT16,
    ETHOSC_INT32,
    ETHOSC_INT64,
    ETHOSC_FLOAT32
};

/* An input or an output. Each element stands for the real value (stored - zero_point) * scale.
 * Floats and plain integers have a scale of 1 and a zero point of 0. */
struct ethosc_tensor {
    void *data;
    size_t elements, bytes;
    enum ethosc_type type;
    float scale;
    int32_t zero_point;
};

/* The real value of one element. */
float ethosc_value(const struct ethosc_tensor *tensor, size_t index);

/* Fills a tensor from real values, in memory order. It rounds ties to even, and saturates. */
void ethosc_quantize(const struct ethosc_tensor *tensor, const float *values);

/* Writes the real value of every element to `values`. */
void ethosc_dequantize(const struct ethosc_tensor *tensor, float *values);

/* A camera's frame: rows of grey bytes, or of interleaved R, G and B bytes. */
struct ethosc_frame {
    const uint8_t *pixels;
    int width, height;
    int channels;  /* 1 or 3 */
    size_t stride; /* The bytes from one row to the next. */
};

/* How a frame is fitted to an input of another shape. */
enum ethosc_fit { ETHOSC_CROP, ETHOSC_LETTERBOX, ETHOSC_STRETCH };

/* How an input holds an image. If the model was compiled with --pixels, --mean, --std or --resize,
 * its header has an initializer for this, such as MODEL_INPUT0_IMAGE. */
struct ethosc_image {
    int width, height;
    int channels; /* 1 or 3 */
    bool planar;  /* Each channel is a plane of its own (NCHW), and not interleaved (NHWC). */
    enum ethosc_fit fit;
    float mean[3], std[3]; /* A pixel of 0 to 1 becomes the real value (pixel - mean) / std. */
};

/* Resizes a frame into an input as ethosc resized the calibration images: bilinear, averaging over
 * all the pixels that an output covers. Each pixel is within 1 in 255 of ethosc's. */
void ethosc_resize(const struct ethosc_tensor *input, const struct ethosc_image *image,
                   const struct ethosc_frame *frame);

struct ethosc_match {
    size_t index;
    float score;
    const char *label;
};

/* Writes the k largest elements to `best`, largest first, and returns how many there are. Of equal
 * elements, the first wins. `labels` is NULL, or has one for each element. */
size_t ethosc_top_k(const struct ethosc_tensor *scores, const char *const *labels,
                    struct ethosc_match *best, size_t k);

struct ethosc_box {
    float left, top, right, bottom, score;
    int category;
};

/* Non-maximum suppression. It drops each box whose intersection over union with a better box of
 * the same category is above `max_iou`. The boxes that remain are moved to the front, best first,
 * and their number is returned. */
size_t ethosc_nms(struct ethosc_box *boxes, size_t count, float max_iou);

/* The CRC-32 of zlib. Start with a `crc` of 0, or pass an earlier result to go on from it. */
uint32_t ethosc_crc32(uint32_t crc, const void *data, size_t count);

#ifdef __cplusplus
}
#endif

#endif
