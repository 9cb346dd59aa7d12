// Asks llama.cpp itself. Usage: llama_oracle ids|logits FILE.gguf
//   ids     reads texts, each ended by a zero byte, and prints a line of token ids for each
//   logits  reads token ids, and writes every position's logits as float32
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 4096 };

int main(int argc, char **argv) {
    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.vocab_only = !strcmp(argv[1], "ids");
    struct llama_model *model = llama_model_load_from_file(argv[2], loading);
    if (!model) return 1;
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    llama_token ids[MOST];
    if (loading.vocab_only) {
        char *text = NULL;
        size_t room = 0;
        while (getdelim(&text, &room, 0, stdin) > 0) {
            int count = llama_tokenize(vocabulary, text, strlen(text), ids, MOST, true, true);
            for (int i = 0; i < count; i++) printf("%d ", ids[i]);
            puts("");
        }
        return 0;
    }
    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = 256, running.n_threads = running.n_threads_batch = 1;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, running);
    struct llama_batch batch = llama_batch_init(MOST, 0, 1);
    for (int i = 0; scanf("%d", batch.token + i) == 1; batch.n_tokens = ++i)
        batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = true;
    if (!context || llama_decode(context, batch)) return 1;
    fwrite(llama_get_logits(context), sizeof(float) * llama_vocab_n_tokens(vocabulary), batch.n_tokens, stdout);
    return 0;
}
