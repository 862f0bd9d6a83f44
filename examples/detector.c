/* The firmware's side of detector.py: run the NPU, keep the confident cells, drop the duplicates. */
#include "detector.h"

#define LEAST_SCORE 0.5f
#define MOST_OVERLAP 0.3f

struct detection {
    float left, top, right, bottom, score;
    int kind;
};

static const int frame_shape[] = DETECTOR_INPUT0_SHAPE; /* 1, height, width, 3 */
static const int grid_shape[] = DETECTOR_OUTPUT0_SHAPE; /* 1, rows, columns, classes */

static float shared_length(float start, float end, float other_start, float other_end) {
    float length = (end < other_end ? end : other_end) - (start > other_start ? start : other_start);
    return length > 0 ? length : 0;
}

static float area(const struct detection *box) {
    return (box->right - box->left) * (box->bottom - box->top);
}

static int overlaps(const struct detection *a, const struct detection *b) {
    float shared = shared_length(a->left, a->right, b->left, b->right) *
                   shared_length(a->top, a->bottom, b->top, b->bottom);
    return shared > MOST_OVERLAP * (area(a) + area(b) - shared);
}

static float distance(int8_t level) {
    return (float)(level - DETECTOR_OUTPUT1_ZERO_POINT) * DETECTOR_OUTPUT1_SCALE;
}

/* The box of the score at `index`. In NHWC, a cell's values lie side by side. */
static struct detection decode(const int8_t *scores, const int8_t *sides, int index) {
    const int columns = grid_shape[2], classes = grid_shape[3], cell = index / classes;
    const float stride = (float)frame_shape[2] / (float)columns;
    const float x = ((float)(cell % columns) + 0.5f) * stride;
    const float y = ((float)(cell / columns) + 0.5f) * stride;
    struct detection box;
    box.left = x - distance(sides[4 * cell]);
    box.top = y - distance(sides[4 * cell + 1]);
    box.right = x + distance(sides[4 * cell + 2]);
    box.bottom = y + distance(sides[4 * cell + 3]);
    box.score = (float)(scores[index] - DETECTOR_OUTPUT0_ZERO_POINT) * DETECTOR_OUTPUT0_SCALE;
    box.kind = index % classes;
    return box;
}

/* The camera has written RGB bytes, less 128, at arena + DETECTOR_INPUT0_OFFSET. Returns how many
 * objects were found, best first, or -1 if the NPU failed. */
int detect(struct ethosu_driver *driver, uint8_t *arena, struct detection *found, int capacity) {
    int8_t *scores = (int8_t *)(arena + DETECTOR_OUTPUT0_OFFSET);
    const int8_t *sides = (const int8_t *)(arena + DETECTOR_OUTPUT1_OFFSET);
    /* The threshold becomes a level once, so that only the few scores above it become floats. */
    const int least = (int)(LEAST_SCORE / DETECTOR_OUTPUT0_SCALE) + DETECTOR_OUTPUT0_ZERO_POINT;
    int count = 0;
    if (detector_run(driver, arena) != 0) return -1;
    while (count < capacity) {
        int best = 0, is_new = 1;
        for (int i = 1; i < DETECTOR_OUTPUT0_ELEMENTS; i++)
            if (scores[i] > scores[best]) best = i;
        if (scores[best] <= least) break;
        found[count] = decode(scores, sides, best);
        scores[best] = INT8_MIN;
        for (int i = 0; i < count; i++)
            if (found[i].kind == found[count].kind && overlaps(&found[i], &found[count])) is_new = 0;
        count += is_new;
    }
    return count;
}
