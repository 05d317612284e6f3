// Runs a model in the build of llama.cpp that this is compiled against, and shows the nodes of its graph.
// Requests are words on standard input. A reply is one line, followed by raw bytes if it is "bytes N".
// tap_program.py is the other side, and decides which nodes it wants.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

static FILE *replies;
static llama_model *model;
static llama_context *context;
static bool watching;

static long long number() {
    long long value;
    if (!(std::cin >> value)) std::exit(0);
    return value;
}

// A text comes as its length, one space, and its bytes.
static std::string text() {
    std::string value(number(), '\0');
    std::cin.get();
    std::cin.read(value.data(), value.size());
    return value;
}

static void reply(const std::string &line) {
    std::fprintf(replies, "%s\n", line.c_str());
    std::fflush(replies);
}

static void send(const void *data, size_t size) {
    std::fprintf(replies, "bytes %zu\n", size);
    std::fwrite(data, 1, size, replies);
    std::fflush(replies);
}

static long long address(const ggml_tensor *node) { return reinterpret_cast<intptr_t>(node); }

static void describe(const ggml_tensor *node) {
    std::fprintf(replies, "node %lld %lld %lld %d %d %d", address(node), address(node->src[0]), address(node->src[1]),
                 int(node->type), int(ggml_is_contiguous(node)), node->op_params[0]);
    for (long long extent : node->ne) std::fprintf(replies, " %lld", extent);
    std::fprintf(replies, " %s %s\n", ggml_op_desc(node), ggml_get_name(node));
}

static bool on_node(ggml_tensor *node, bool asking, void *) {
    if (!watching) return !asking;
    if (asking) {
        for (const ggml_tensor *each : {node->src[0], node->src[1], node})
            if (each) describe(each);
        reply("ask " + std::to_string(address(node)));
        return number();
    }
    reply("ready " + std::to_string(address(node)));
    while (auto *wanted = reinterpret_cast<ggml_tensor *>(number())) {
        std::vector<char> bytes(ggml_nbytes(wanted));
        ggml_backend_tensor_get(wanted, bytes.data(), 0, bytes.size());
        send(bytes.data(), bytes.size());
    }
    return true;
}

// Older builds have a switch for flash attention, which is off by default. Newer ones have three values.
template <class Parameters>
static auto set_flash(Parameters &parameters, int value, int) -> decltype(parameters.flash_attn_type, void()) {
    parameters.flash_attn_type = decltype(parameters.flash_attn_type)(value);
}

template <class Parameters>
static void set_flash(Parameters &parameters, int value, long) {
    parameters.flash_attn = value > 0;
}

static bool load() {
    llama_model_params parameters = llama_model_default_params();
    parameters.n_gpu_layers = 999;
    return (model = llama_model_load_from_file(text().c_str(), parameters));
}

static bool empty_context() {
    if (context) llama_free(context);
    llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = number();
    parameters.n_batch = parameters.n_ubatch = number();
    parameters.n_seq_max = number();
    parameters.type_k = parameters.type_v = ggml_type(number());
    set_flash(parameters, number(), 0);
    parameters.swa_full = number();
    parameters.n_threads = parameters.n_threads_batch = number();
    if (int pooling = number()) {
        parameters.embeddings = true;
        parameters.pooling_type = decltype(parameters.pooling_type)(pooling);
    }
    parameters.cb_eval = on_node;
    return (context = llama_init_from_model(model, parameters));
}

static bool decode() {
    watching = number();
    const int count = number();
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int index = 0; index < count; index++) {
        batch.token[index] = number();
        batch.pos[index] = number();
        batch.seq_id[index][0] = number();
        batch.n_seq_id[index] = 1;
        // Without logits at every position, the last block drops rows.
        batch.logits[index] = true;
    }
    const int status = llama_decode(context, batch);
    llama_batch_free(batch);
    watching = false;
    return status == 0;
}

static bool send_floats(const float *values, size_t count) {
    if (values) send(values, count * sizeof(float));
    return values;
}

static bool shift() {
    const int end = number(), distance = number();
    llama_memory_t memory = llama_get_memory(context);
    const bool can = llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 0, end, -1);
    if (can) llama_memory_seq_add(memory, 0, 0, end, distance);
    send(&can, 1);
    return true;
}

static bool tokenize() {
    const bool add_special = number();
    const std::string words = text();
    // A byte can become three where SentencePiece escapes a space.
    std::vector<llama_token> ids(3 * words.size() + 8);
    const int count = llama_tokenize(llama_model_get_vocab(model), words.data(), words.size(), ids.data(), ids.size(),
                                     add_special, true);
    if (count >= 0) send(ids.data(), count * sizeof(llama_token));
    return count >= 0;
}

static bool gpus() {
    for (size_t index = 0; index < ggml_backend_dev_count(); index++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(index);
        const auto type = ggml_backend_dev_type(device);
        const std::string name = ggml_backend_dev_description(device);
        if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL) send(name.data(), name.size());
    }
    return true;
}

static bool answer(const std::string &request) {
    if (request == "load") return load();
    if (request == "empty_context") return empty_context();
    if (request == "decode") return decode();
    if (request == "shift") return shift();
    if (request == "tokenize") return tokenize();
    if (request == "gpus") return gpus();
    if (request == "pooled") return send_floats(llama_get_embeddings_seq(context, number()), llama_model_n_embd(model));
    const size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    return request == "logits" && send_floats(llama_get_logits_ith(context, number()), vocabulary);
}

// The arguments are the folders that may hold backends which the build loads at run time.
int main(int count, char **folders) {
    // Whatever llama.cpp prints must not land among the replies.
    replies = fdopen(dup(1), "wb");
    dup2(2, 1);
    std::ios::sync_with_stdio(false);
    llama_log_set(
        [](ggml_log_level level, const char *line, void *) {
            if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::fputs(line, stderr);
        },
        nullptr);
    for (int index = 1; index < count && ggml_backend_reg_count() == 0; index++)
        ggml_backend_load_all_from_path(folders[index]);
    llama_backend_init();
    for (std::string request; std::cin >> request;) reply(answer(request) ? "end" : "refused");
}
