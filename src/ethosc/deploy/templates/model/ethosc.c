/* The helpers that ethosc.h describes. */
#include "ethosc.h"

#include <math.h>
#include <string.h>

/* The grey that surrounds a letterboxed picture. */
#define LETTERBOX_GREY 114.0f

static float larger(float a, float b) { return a > b ? a : b; }
static float smaller(float a, float b) { return a < b ? a : b; }

float ethosc_value(const struct ethosc_tensor *tensor, size_t index) {
    int32_t stored;
    switch (tensor->type) {
    case ETHOSC_INT8: stored = ((const int8_t *)tensor->data)[index]; break;
    case ETHOSC_UINT8: stored = ((const uint8_t *)tensor->data)[index]; break;
    case ETHOSC_INT16: stored = ((const int16_t *)tensor->data)[index]; break;
    case ETHOSC_INT32: stored = ((const int32_t *)tensor->data)[index]; break;
    case ETHOSC_INT64: return (float)((const int64_t *)tensor->data)[index];
    default: return ((const float *)tensor->data)[index];
    }
    return (float)(stored - tensor->zero_point) * tensor->scale;
}

/* Rounds `steps`, adds the zero point and saturates. NaN becomes the lowest level. */
static int32_t level(float steps, int32_t zero_point, int32_t lowest, int32_t highest) {
    const float value = rintf(steps) + (float)zero_point;
    if (value >= (float)highest) return highest;
    return value > (float)lowest ? (int32_t)value : lowest;
}

/* `steps` is the real value divided by the tensor's scale. */
static void store(const struct ethosc_tensor *tensor, size_t index, float steps) {
    void *const data = tensor->data;
    const int32_t zero = tensor->zero_point;
    switch (tensor->type) {
    case ETHOSC_INT8: ((int8_t *)data)[index] = (int8_t)level(steps, zero, -128, 127); break;
    case ETHOSC_UINT8: ((uint8_t *)data)[index] = (uint8_t)level(steps, zero, 0, 255); break;
    case ETHOSC_INT16: ((int16_t *)data)[index] = (int16_t)level(steps, zero, -32768, 32767); break;
    case ETHOSC_INT32: ((int32_t *)data)[index] = level(steps, zero, INT32_MIN, INT32_MAX); break;
    case ETHOSC_INT64: ((int64_t *)data)[index] = level(steps, zero, INT32_MIN, INT32_MAX); break;
    default: ((float *)data)[index] = steps;
    }
}

void ethosc_quantize(const struct ethosc_tensor *tensor, const float *values) {
    const float reciprocal = 1.0f / tensor->scale;
    for (size_t i = 0; i < tensor->elements; i++) store(tensor, i, values[i] * reciprocal);
}

void ethosc_dequantize(const struct ethosc_tensor *tensor, float *values) {
    for (size_t i = 0; i < tensor->elements; i++) values[i] = ethosc_value(tensor, i);
}

/* One axis of a resize. `count` outputs, from number `first` on, show the frame from position
 * `start`, and each covers `step` of its pixels. Any other output is padding. */
struct axis {
    int first, count;
    float start, step;
};

/* A picture that keeps its shape is enlarged by `to` / `from` on both axes. */
static struct axis fitted(enum ethosc_fit fit, int pixels, int outputs, int from, int to) {
    struct axis axis = {0, outputs, 0.0f, 0.0f};
    float shown = (float)pixels;
    if (fit == ETHOSC_CROP) shown = (float)(outputs * from) / (float)to;
    if (fit == ETHOSC_LETTERBOX) axis.count = (2 * pixels * to + from) / (2 * from);
    if (axis.count == 0) axis.count = 1;
    axis.first = (outputs - axis.count) / 2;
    axis.start = ((float)pixels - shown) / 2;
    axis.step = shown / (float)axis.count;
    return axis;
}

/* The pixels that one output averages, with weights that fall in a straight line from `centre`. */
struct window {
    int first, end;
    float centre, slope;
};

static struct window window_of(const struct axis *axis, int output, int pixels) {
    const int place = output - axis->first;
    const float reach = larger(axis->step, 1.0f);
    struct window window = {0, 0, 0.0f, 1.0f / reach};
    if (place < 0 || place >= axis->count) return window;
    window.centre = axis->start + ((float)place + 0.5f) * axis->step;
    window.first = (int)larger(window.centre - reach + 0.5f, 0.0f);
    window.end = (int)smaller(window.centre + reach + 0.5f, (float)pixels);
    return window;
}

static float weight_of(const struct window *window, int pixel) {
    return larger(1.0f - fabsf((float)pixel + 0.5f - window->centre) * window->slope, 0.0f);
}

/* The weighted mean of R, G and B under two windows, or the padding if one of them is empty. */
static void average(const struct ethosc_frame *frame, const struct window *rows,
                    const struct window *columns, float rgb[3]) {
    const int next = frame->channels > 1; /* A grey byte serves as all three colours. */
    float red = 0.0f, green = 0.0f, blue = 0.0f, total = 0.0f;
    for (int y = rows->first; y < rows->end; y++) {
        const uint8_t *const row = frame->pixels + (size_t)y * frame->stride;
        const float row_weight = weight_of(rows, y);
        for (int x = columns->first; x < columns->end; x++) {
            const uint8_t *const pixel = row + x * frame->channels;
            const float weight = row_weight * weight_of(columns, x);
            red += weight * (float)pixel[0];
            green += weight * (float)pixel[next];
            blue += weight * (float)pixel[2 * next];
            total += weight;
        }
    }
    rgb[0] = total > 0 ? red / total : LETTERBOX_GREY;
    rgb[1] = total > 0 ? green / total : LETTERBOX_GREY;
    rgb[2] = total > 0 ? blue / total : LETTERBOX_GREY;
}

void ethosc_resize(const struct ethosc_tensor *input, const struct ethosc_image *image,
                   const struct ethosc_frame *frame) {
    /* A crop of a wide frame keeps its full height, and a letterbox its full width. */
    const bool is_wide = frame->width * image->height >= frame->height * image->width;
    const bool by_height = is_wide == (image->fit == ETHOSC_CROP);
    const int from = by_height ? frame->height : frame->width;
    const int to = by_height ? image->height : image->width;
    const struct axis across = fitted(image->fit, frame->width, image->width, from, to);
    const struct axis down = fitted(image->fit, frame->height, image->height, from, to);
    const int pixel_step = image->planar ? 1 : image->channels;
    const int channel_step = image->planar ? image->width * image->height : 1;
    float gain[3], offset[3];
    for (int c = 0; c < image->channels; c++) {
        gain[c] = 1.0f / (255.0f * image->std[c] * input->scale);
        offset[c] = -255.0f * image->mean[c] * gain[c];
    }
    for (int y = 0; y < image->height; y++) {
        const struct window rows = window_of(&down, y, frame->height);
        for (int x = 0; x < image->width; x++) {
            const struct window columns = window_of(&across, x, frame->width);
            const int first = (y * image->width + x) * pixel_step;
            float rgb[3];
            average(frame, &rows, &columns, rgb);
            if (image->channels == 1) rgb[0] = 0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2];
            for (int c = 0; c < image->channels; c++) {
                const float steps = rintf(rgb[c]) * gain[c] + offset[c];
                store(input, (size_t)(first + c * channel_step), steps);
            }
        }
    }
}

size_t ethosc_top_k(const struct ethosc_tensor *scores, const char *const *labels,
                    struct ethosc_match *best, size_t k) {
    size_t count = 0;
    for (size_t index = 0; index < scores->elements; index++) {
        const float score = ethosc_value(scores, index);
        size_t place = count;
        while (place > 0 && best[place - 1].score < score) place--;
        if (place == k) continue;
        if (count < k) count++;
        memmove(best + place + 1, best + place, (count - 1 - place) * sizeof *best);
        best[place].index = index;
        best[place].score = score;
        best[place].label = labels ? labels[index] : NULL;
    }
    return count;
}

static float area(const struct ethosc_box *box) {
    return (box->right - box->left) * (box->bottom - box->top);
}

static bool overlaps(const struct ethosc_box *a, const struct ethosc_box *b, float max_iou) {
    const float width = smaller(a->right, b->right) - larger(a->left, b->left);
    const float height = smaller(a->bottom, b->bottom) - larger(a->top, b->top);
    const float shared = larger(width, 0.0f) * larger(height, 0.0f);
    return a->category == b->category && shared > max_iou * (area(a) + area(b) - shared);
}

size_t ethosc_nms(struct ethosc_box *boxes, size_t count, float max_iou) {
    for (size_t kept = 0; kept < count; kept++) {
        size_t best = kept, end = kept + 1;
        struct ethosc_box winner;
        for (size_t i = kept + 1; i < count; i++)
            if (boxes[i].score > boxes[best].score) best = i;
        /* The others keep their order, so that the first of equal scores always wins. */
        winner = boxes[best];
        memmove(boxes + kept + 1, boxes + kept, (best - kept) * sizeof *boxes);
        boxes[kept] = winner;
        for (size_t i = kept + 1; i < count; i++)
            if (!overlaps(&winner, &boxes[i], max_iou)) boxes[end++] = boxes[i];
        count = end;
    }
    return count;
}

uint32_t ethosc_crc32(uint32_t crc, const void *data, size_t count) {
    /* A table for four bits at a time is several times faster than none, and takes 64 bytes. */
    static const uint32_t table[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
        0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
        0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C};
    const uint8_t *bytes = (const uint8_t *)data;
    crc = ~crc;
    while (count--) {
        crc ^= *bytes++;
        crc = (crc >> 4) ^ table[crc & 15];
        crc = (crc >> 4) ^ table[crc & 15];
    }
    return ~crc;
}
