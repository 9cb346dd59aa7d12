// What Python sees of the core. cffi parses this file too, so it has no preprocessor lines; include core.h instead.
// Nothing here checks its arguments: the Python side validates every shape, token and position first.

// ggml's numbers for the types that have kernels.
// clang-format off
typedef enum {
    F32 = 0, F16 = 1, BF16 = 30, I8 = 24,  // the last is for the KV cache alone
    Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21, IQ4_NL = 20, IQ4_XS = 23,
} Type;
// clang-format on
enum {
    STRIP = 64,      // outputs that are packed together
    WIDEST = 16384,  // the most outputs in a panel
    BATCH = 256,     // the most tokens in one call
    BINS = 4096,     // in a histogram, where a magnitude's bin is the top 13 bits of its float
};
enum { CODEWORDS = 1024 };

// What the codes of an interleaved type stand for.
typedef struct {
    // A lattice's magnitudes, as codes. Weights 0 to 3 are at bits 0, 8, 4 and 12, and 4 to 7 two bits above those.
    uint16_t codewords[CODEWORDS];
    uint8_t bytes[2][CODEWORDS];  // their low bytes, and their high ones
    int8_t values[16];            // by nibble
} Codebook;

// Some neighbouring outputs of a matrix, with all their inputs: one thread's task. layout.h and interleaved.h have the
// bytes.
typedef struct {
    uint8_t *data;
    Type type;
    int inputs, first, width;  // the last two count outputs, and are multiples of STRIP
    const Codebook *codebook;  // for an interleaved type
} Panel;

// Fused parts, such as Q, K and V, each start at a multiple of STRIP.
typedef struct {
    const Panel *panels;
    int count, outputs;
    const float *bias;  // or NULL
} Matrix;

typedef struct {
    Matrix gate_up, down;
} Expert;

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *q_norm, *k_norm, *post_attention_norm, *post_mlp_norm;  // each may be NULL
    Matrix qkv, out, router;                                             // a dense layer's router has no panels
    const Expert *experts;                                               // and its MLP is its one expert
    bool local;                                                          // attends within the window only
} Layer;

typedef struct {
    int depth, hidden, heads, kv_heads, head_size, rotated, neurons, experts, active, vocabulary, window;
    float epsilon, embedding_scale, attention_scale, residual_scale, logit_scale, rope_gain;
    bool rotates_halves, norms_heads_apart, renormalizes, gelu;
    Type cache_type;            // F16, or I8 with a scale for each position's head
    const double *frequencies;  // [2][rotated / 2]: for global layers, then for local ones
    const float *final_norm;
    const Layer *layers;
    Matrix embedding, head;
} Model;

typedef enum { QKV, OUT, GATE_UP, DOWN, PROJECTIONS } Projection;

typedef struct {
    float thresholds[PROJECTIONS];  // smaller inputs are left out. DOWN's count times their expert's gate
    float skip_below;               // a token skips the layer if its update ratio (see `SkipState`) is less
} LayerThresholds;

// Work that is left undone. Each token decides for itself, whatever the batch. All zeros give the exact model.
typedef struct {
    const LayerThresholds *layers;
    int most_skipped;  // layers, by one token
    float least_gate;  // a token drops the experts, but for its first, that have a smaller share of its gates
} LossyThresholds;

// What one layer saw and did.
typedef struct {
    uint64_t magnitudes[PROJECTIONS][BINS], update_ratios[BINS];
    uint64_t unread[PROJECTIONS];  // of the inputs in `magnitudes`
    uint64_t runs, experts;        // tokens that ran the layer, and the experts that they ran
} Tally;

// A token, and where it stands. A batch may mix sequences, each with a cache of its own.
typedef struct {
    int id, position;
    uint8_t *cache;
} Token;

typedef struct Kernels Kernels;
typedef struct Engine Engine;

// NULL if this CPU cannot run them.
const Kernels *find_kernels(const char *name);

size_t panel_bytes(const Panel *panel);
// Packs `count` rows as GGUF stores them into a zeroed panel, from its output `first`, a multiple of STRIP.
void pack(const Panel *panel, int first, const uint8_t *rows, int count);

// `context` is a multiple of STRIP. Returns NULL without the memory or the threads.
Engine *engine_new(const Model *model, const Kernels *kernels, int threads, int context);
void engine_free(Engine *engine);
size_t cache_bytes(const Model *model, int context);
// Copies at least the first `count` positions.
void copy_cache(const Model *model, int context, uint8_t *to, const uint8_t *from, int count);
size_t scratch_bytes(const Model *model, int tokens);
// Runs tokens, and writes their states after the final norm: [count][hidden].
// It adds to `tallies`, one for each layer, unless that is NULL.
void forward(Engine *engine, const Token *tokens, int count, const LossyThresholds *lossy, Tally *tallies,
             float *states);
// Writes [count][head.outputs]. Each state's entries under its threshold are left out.
void project(Engine *engine, const float *states, const float *thresholds, int count, float *logits);
// Overwrites some of one state's logits with their exact values. `rows` is a planar head, as GGUF stores it.
void rescore(Engine *engine, const uint8_t *rows, const float *state, const int32_t *ids, int count, float *logits);

// Reads every word, for measuring bandwidth.
uint64_t read_memory(const Kernels *kernels, const uint64_t *words, size_t count);
