// Runs a model in the build of llama.cpp that this is compiled against, and shows the nodes of its graph.
// protocol.py describes the messages, and worker.py answers the same ones for the pinned build.

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#else
#include <unistd.h>
#endif

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

using Numbers = std::vector<long long>;

struct Message {
    std::string name;
    Numbers numbers;
    std::string payload;
};

static FILE *replies;
static llama_model *model;
static llama_context *context;
static bool watching;
static std::set<const ggml_tensor *> described;
static Numbers wanted;

static Message receive() {
    std::fflush(replies);
    Message message;
    std::string line;
    if (!std::getline(std::cin, line)) std::exit(0);
    std::istringstream words(line);
    words >> message.name;
    for (long long number; words >> number;) message.numbers.push_back(number);
    message.payload.resize(message.numbers.back());
    message.numbers.pop_back();
    std::cin.read(message.payload.data(), message.payload.size());
    return message;
}

static void announce(const char *name, const Numbers &numbers, size_t size) {
    std::fputs(name, replies);
    for (long long number : numbers) std::fprintf(replies, " %lld", number);
    std::fprintf(replies, " %zu\n", size);
}

static void send(const char *name, const Numbers &numbers, const void *payload = "", size_t size = 0) {
    announce(name, numbers, size);
    std::fwrite(payload, 1, size, replies);
}

static long long address(const ggml_tensor *node) { return reinterpret_cast<intptr_t>(node); }

static void describe(const ggml_tensor *node) {
    if (!node || !described.insert(node).second) return;
    describe(node->src[0]);
    describe(node->src[1]);
    Numbers numbers = {address(node), address(node->src[0]),    address(node->src[1]),
                       node->type,    ggml_is_contiguous(node), node->op_params[0]};
    numbers.insert(numbers.end(), node->ne, node->ne + 4);
    const std::string names = std::string(ggml_op_desc(node)) + " " + ggml_get_name(node);
    send("node", numbers, names.data(), names.size());
}

static bool on_node(ggml_tensor *node, bool asking, void *) {
    if (!watching) return !asking;
    if (asking) {
        describe(node);
        send("ask", {address(node)});
        const Message answer = receive();
        wanted = answer.numbers;
        return answer.name == "read";
    }
    for (long long each : wanted) {
        const auto *tensor = reinterpret_cast<ggml_tensor *>(each);
        std::vector<char> bytes(ggml_nbytes(tensor));
        ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
        send("data", {}, bytes.data(), bytes.size());
    }
    wanted.clear();
    std::fflush(replies);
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

static bool load(const std::string &path) {
    llama_model_params parameters = llama_model_default_params();
    parameters.n_gpu_layers = 999;
    return (model = llama_model_load_from_file(path.c_str(), parameters));
}

static bool empty_context(const Numbers &settings) {
    const auto capacity = settings[0], batch = settings[1], sequences = settings[2], pooling = settings[6];
    if (context) llama_free(context);
    llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = capacity * sequences;
    parameters.n_batch = parameters.n_ubatch = batch * sequences;
    parameters.n_seq_max = sequences;
    parameters.type_k = parameters.type_v = ggml_type(settings[3]);
    set_flash(parameters, settings[4], 0);
    parameters.swa_full = batch >= capacity;
    parameters.n_threads = parameters.n_threads_batch = settings[5];
    if (pooling) {
        parameters.embeddings = true;
        parameters.pooling_type = decltype(parameters.pooling_type)(pooling);
    }
    parameters.cb_eval = on_node;
    return (context = llama_init_from_model(model, parameters));
}

static bool decode(bool watches, const std::string &payload) {
    std::vector<int32_t> entries(payload.size() / sizeof(int32_t));
    std::memcpy(entries.data(), payload.data(), payload.size());
    llama_batch batch = llama_batch_init(entries.size() / 4, 0, 1);
    batch.n_tokens = entries.size() / 4;
    for (int index = 0; index < batch.n_tokens; index++) {
        batch.token[index] = entries[4 * index];
        batch.pos[index] = entries[4 * index + 1];
        batch.seq_id[index][0] = entries[4 * index + 2];
        batch.n_seq_id[index] = 1;
        batch.logits[index] = entries[4 * index + 3];
    }
    watching = watches;
    const int status = llama_decode(context, batch);
    watching = false;
    described.clear();
    llama_batch_free(batch);
    return status == 0;
}

static bool logits(const Numbers &rows) {
    const size_t width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (long long row : rows)
        if (!llama_get_logits_ith(context, row)) return false;
    announce("data", {}, rows.size() * width * sizeof(float));
    for (long long row : rows) std::fwrite(llama_get_logits_ith(context, row), sizeof(float), width, replies);
    return true;
}

static bool pooled(int sequence) {
    const float *vector = llama_get_embeddings_seq(context, sequence);
    const bool is_ranking = llama_pooling_type(context) == LLAMA_POOLING_TYPE_RANK;
    const size_t size = is_ranking ? llama_model_n_cls_out(model) : llama_model_n_embd(model);
    if (vector) send("data", {}, vector, size * sizeof(float));
    return vector;
}

static bool shift(int end, int distance) {
    llama_memory_t memory = llama_get_memory(context);
    const bool can = llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 0, end, -1);
    if (can) llama_memory_seq_add(memory, 0, 0, end, distance);
    send("data", {}, &can, 1);
    return true;
}

static bool tokenize(bool add_special, bool parse_special, const std::string &text) {
    // A byte can become three where SentencePiece escapes a space.
    std::vector<llama_token> ids(3 * text.size() + 8);
    const int count = llama_tokenize(llama_model_get_vocab(model), text.data(), text.size(), ids.data(), ids.size(),
                                     add_special, parse_special);
    if (count >= 0) send("data", {}, ids.data(), count * sizeof(llama_token));
    return count >= 0;
}

static bool gpus() {
    for (size_t index = 0; index < ggml_backend_dev_count(); index++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(index);
        const auto type = ggml_backend_dev_type(device);
        const std::string name = ggml_backend_dev_description(device);
        if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL)
            send("data", {}, name.data(), name.size());
    }
    return true;
}

static bool answer(const Message &request) {
    const auto &[name, numbers, payload] = request;
    if (name == "load") return load(payload);
    if (name == "empty_context") return empty_context(numbers);
    if (name == "decode") return decode(numbers[0], payload);
    if (name == "logits") return logits(numbers);
    if (name == "pooled") return pooled(numbers[0]);
    if (name == "shift") return shift(numbers[0], numbers[1]);
    if (name == "tokenize") return tokenize(numbers[0], numbers[1], payload);
    return name == "gpus" && gpus();
}

// The arguments are the folders that may hold backends which the build loads at run time.
int main(int count, char **folders) {
#ifdef _WIN32
    // In text mode, Windows would change the bytes that look like line ends.
    _setmode(0, _O_BINARY);
    _setmode(1, _O_BINARY);
#endif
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
    while (true) send(answer(receive()) ? "end" : "refused", {});
}
