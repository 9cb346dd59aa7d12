// What Python sees of the core. cffi parses this file too, so it has no preprocessor lines; include core.h instead.
// Nothing here checks its arguments: the Python side validates every shape, token and position first.

// ggml's numbers for the types that have kernels.
// clang-format off
typedef enum {
    F32 = 0, F16 = 1, BF16 = 30, I8 = 24,  // the last is for the KV cache alone
    Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21, IQ4_NL = 20, IQ4_XS = 23,
    MXFP4 = 39,
    EXPANDED = 64,  // added to a lattice's type, for a panel that holds the codewords and not their indices
    COMPACT = 128,  // added to Q4_K, Q5_K or Q6_K, for an interleaved panel and not a planar one
} Type;
// clang-format on
enum {
    STRIP = 64,      // outputs that are packed together
    WIDEST = 16384,  // the most outputs in a panel
    BATCH = 256,     // the most tokens in one call
    BINS = 4096,     // in a histogram, where a magnitude's bin is the top 13 bits of its float
    UNDOABLE = 16,   // the most positions by which a recurrent state may trail its sequence
    LONGEST_HEAD = 1024,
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
    int pairs;
    float gain;
    const double *frequencies;  // [pairs], in radians for each position
} Rope;
enum { NO_ROPE = -1, ROPES = 2 };

// In the structures below, a vector that a model does not have is NULL, and such a matrix has no panels.

// The layer's `qkv` gives queries, keys and values.
typedef struct {
    int heads, kv_heads, head_size;
    int window;  // the positions that a query sees, or 0 for all
    int rope;    // which of the model's, or NO_ROPE
    int source;  // the layer whose keys and values it reads. If that is an earlier one, `qkv` gives only queries
    float scale;
    bool gated;            // each query head is followed by a sigmoid gate for its output
    bool keys_are_values;  // before their norm and rotation, so `qkv` gives no values
    bool norms_values;     // with no gains
    const float *q_norm, *k_norm;
    const float *sinks;  // [heads]: one more score in each softmax, which has no value
} Attention;

// A short convolution's `qkv` gives two factors of its input, and then its output's gate. A delta net's gives queries,
// keys and values as one part, and then each head's write strength, each head's time step, and the output's gate.
typedef struct {
    int channels, taps;
    const float *conv;  // [taps][channels], the oldest first
    // A delta net's.
    int heads, key_heads, head_size;
    // Value heads take the key heads in turn, unless they are grouped by key head. Then the strengths and the time
    // steps are one part, in which each group's strengths come before its steps.
    bool grouped;
    const float *decay_rates, *step_biases, *norm;  // [heads], [heads] and [head_size]
} Recurrence;

// Experts, of which each token takes a few. A dense MLP is one expert with no router.
typedef struct {
    int count, active, neurons;
    const Expert *experts;
    const float *norm, *post_norm;
    Matrix router;
    const float *router_norm;     // if the router does not read what the experts read
    const float *selection_bias;  // [count]: it changes which experts are chosen, and not their gates
    const float *expert_scales;   // [count]
    const float *gate;            // [hidden], in place of a router: the one expert's gate is a sigmoid of this product
    bool sigmoid, renormalizes;   // the first is in place of a softmax
    float router_scale, scale;    // of the softmax's scores, and of the output
} Mlp;

// Per-layer embeddings: each layer adds a gated input of its own, which depends on the token alone.
typedef struct {
    int size;  // of one layer's input, or 0
    Matrix table, projection;
    const float *norm;
} PerLayerEmbedding;

typedef struct {
    Matrix gate, out;
    const float *norm;
} PerLayerInput;

typedef enum { ATTENTION, SHORT_CONV, DELTA_NET } Mixer;

typedef struct {
    Mixer mixer;  // how tokens see each other, between `qkv` and `out`
    Matrix qkv, out;
    Attention attention;
    Recurrence recurrence;
    Mlp mlp, shared;  // the second may have no experts. Their outputs are added
    PerLayerInput input;
    const float *attention_norm, *post_attention_norm, *post_mlp_norm;
    const float *output_scale;  // [1]
} Layer;

// Each multiplies its result by a second operand. CLAMPED_SILU is gpt-oss's.
typedef enum { SILU, GELU, CLAMPED_SILU, SIGMOID } Activation;

typedef struct {
    int depth, hidden, vocabulary;
    float epsilon, embedding_scale, residual_scale, logit_scale;
    int temperature_length;  // attention's scores grow by `temperature_scale` times the logarithm of so many positions
    float temperature_scale;
    bool rotates_halves, norms_heads_apart;
    Activation activation;
    Type cache_type;  // F16, or I8 with a scale for each position's head
    Rope ropes[ROPES];
    const float *final_norm;
    const Layer *layers;
    Matrix embedding, head;
    PerLayerEmbedding per_layer;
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
    uint64_t chosen;               // a bit for each of the first 64 experts that any of them ran
} Tally;

// One sequence's memory. attention.c and recurrent.c have the bytes.
typedef struct {
    uint8_t *kv;
    float *recurrent;
    int settled;  // the positions that the recurrent state has taken in. `forward` advances it
    int settles;  // how far it may advance: no less than `settled`, and within UNDOABLE of the sequence's end
} Cache;

// A token, and where it stands. A batch may mix sequences, and each one's tokens lie together and in order.
typedef struct {
    int id, position;
    Cache *cache;
} Token;

typedef struct Kernels Kernels;
typedef struct Engine Engine;

// NULL if this CPU cannot run them.
const Kernels *find_kernels(const char *name);
// Whether this CPU is AMD's, from before Zen 4.
bool is_early_zen(void);

size_t panel_bytes(const Panel *panel);
// Packs `count` rows as GGUF stores them into a zeroed panel, from its output `first`, a multiple of STRIP.
void pack(const Panel *panel, int first, const uint8_t *rows, int count);

// `context` is a multiple of STRIP. Returns NULL without the memory or the threads.
Engine *engine_new(const Model *model, const Kernels *kernels, int threads, int context);
void engine_free(Engine *engine);
// Of a cache's two parts.
size_t kv_bytes(const Model *model, int context);
size_t recurrent_bytes(const Model *model);
// Of one position's keys and values, as this layer reads them.
size_t position_bytes(const Model *model, const Layer *layer);
// Copies at least the first `count` positions.
void copy_kv(const Model *model, int context, uint8_t *to, const uint8_t *from, int count);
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
