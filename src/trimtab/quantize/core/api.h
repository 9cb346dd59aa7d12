// What Python calls. cffi parses this file, so it has no includes. `quantize/sub_blocks.py` is the reference.

#define MOST_INPUTS 128  // of a sub-block
#define MOST_HALVES 128
#define MOST_LEVELS 16

// A lattice's codewords, each as a left and a right half. Far fewer halves occur than words.
typedef struct {
    int size;  // of a word: 4 or 8
    bool parity;
    float rms;
    int halves;
    const uint8_t *half_levels;  // [halves][size / 2], places in `levels`
    const int *first_partner;    // [halves + 1], where each left half's right halves start in `partners`
    const uint8_t *partners;     // [words]
} Lattice;

// A block type, as `quantize/block_types.py` has it.
typedef struct {
    int inputs;  // of a sub-block
    int width;   // the inputs that are quantized together
    float lowest, highest, step;
    int level_count;  // of a lattice's magnitudes or of uneven values. 0 for plain integers
    float levels[MOST_LEVELS];
    const Lattice *lattice;
    int scale_count;  // of the integers that a sub-block's scale can be. 0 where it is a float
    float first_scale, scale_step;
} Type;

// One sub-block of several matrices.
typedef struct {
    const Type *type;
    int matrices, rows, reach;
    const float *weights;                  // [matrices][inputs][rows]
    const float *importance;               // [matrices][inputs]
    const float *factor, *feedback;        // [matrices][inputs][inputs], or null
    const float *block_scale, *block_min;  // [matrices][rows]
    float *values;                         // like `weights`. If null, the scales are only fitted
    float *scale, *offset;                 // [matrices][rows]
} SubBlock;

// Does one of `parts` equal shares of the rows.
typedef void (*Kernel)(const SubBlock *work, int part, int parts);

// Returns the kernel "avx512", "avx2" or "portable", or null if this CPU cannot run it.
Kernel find_kernel(const char *name);
