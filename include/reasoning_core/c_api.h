/* This is the C API of the engine. It takes token ids, and returns ids and text. docs/embedding.md
 * is the guide, and the C++ headers beside this one say more about each option.
 *
 * An engine keeps trees of token sequences that share their KV cache. A node's "path" is all the
 * tokens from the root of its tree to the node's end. A "step" is one forward pass of the model. A
 * "page" is the unit of the KV cache, and covers 32 token positions. A "namespace" identifies a
 * tenant: cached KV is shared only within a namespace, and the batch and the KV pool are divided
 * fairly between namespaces.
 *
 * A "thought" is the text between the model's thinking markers, such as <think> and </think>. A
 * "governor" is a rule that ends a thought or prunes its run. To "land" is to close a thought for
 * the model, by feeding it a wrap-up sentence and the closing marker, so that an answer follows.
 *
 * These rules hold for the whole API:
 * - A function that can fail returns a status. On failure it stores null in any handle that it was
 *   to return, and rc_last_error() says why.
 * - Any thread may call any function, but no thread may free a handle that another is using. No
 *   function waits for a step unless its comment says so.
 * - The caller frees every handle and every rc_output once, in any order. Freeing null does
 *   nothing. A tree closes, and its runs end, when the last handle to any of its nodes or runs is
 *   freed.
 * - The library needs no argument's memory after the call returns, except what callbacks use.
 * - A struct whose first field is `size` must be set up by its _init function, which takes the
 *   struct's sizeof. Later releases only add fields at the end, so a program keeps working without
 *   a rebuild.
 * - Returned text is UTF-8 and ends with a zero byte. A model can also write zero bytes within its
 *   text. */
#pragma once

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#include "reasoning_core/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A token is an id in the model's vocabulary. */
typedef int32_t rc_token;
/* An engine owns a model, its KV cache, and the thread that batches all runs into steps. */
typedef struct rc_engine rc_engine;
/* A node is an immutable sequence of tokens in a tree, which continues its parent's path. */
typedef struct rc_node rc_node;
/* A run is one piece of work in progress, such as sampling, a prefill or a score. Every run
 * ends. */
typedef struct rc_run rc_run;
/* An rc_events tells an event loop which runs have new output to read. */
typedef struct rc_events rc_events;

typedef enum rc_status {
  RC_OK = 0,
  /* The time limit of rc_run_wait() has passed. The run continues. */
  RC_TIMED_OUT = 1,
  /* The call's arguments were invalid. The call changed nothing. */
  RC_ERROR_ARGUMENT = 2,
  /* A model folder, or a file that the model needs, is missing. */
  RC_ERROR_NOT_FOUND = 3,
  /* The checkpoint is damaged, or of a kind that is not supported. */
  RC_ERROR_MODEL = 4,
  /* The request can never fit the context or the memory. The call changed nothing. */
  RC_ERROR_CAPACITY = 5,
  /* The node is pruned, its tree is closed, or the process has forked. */
  RC_ERROR_STATE = 6,
  /* The queue is full, or the disk cache is in use. The call can be retried later. */
  RC_ERROR_BUSY = 7,
  /* The quota of the tree or the namespace has no tokens left. The call changed nothing. */
  RC_ERROR_QUOTA = 8,
  /* A disk cache or a saved tree cannot be read or written. */
  RC_ERROR_STORAGE = 9,
  /* The GPU is missing, is unsuitable or computes wrong results. */
  RC_ERROR_DEVICE = 10,
  /* A step failed, and the runs in it have ended. Unless a GPU faulted, the engine still works. */
  RC_ERROR_INTERNAL = 11,
  /* A memory allocation failed. */
  RC_ERROR_MEMORY = 12
} rc_status;

/* Returns the error message of the last call that failed on this thread. The message is valid until
 * another call fails on this thread. */
RC_PUBLIC const char* rc_last_error(void);
/* Returns the library's version, such as "0.1.0". */
RC_PUBLIC const char* rc_version(void);

/* ---- Options ---- */

/* RC_UNSET stands for "no value" in the integers whose comments allow it. */
enum { RC_UNSET = -1 };
/* RC_PRECISION_AUTO keeps the checkpoint's own precision for weights, and float16 for KV. */
enum { RC_PRECISION_AUTO, RC_PRECISION_INT8, RC_PRECISION_INT4 };

/* This is the type that a GPU's matrix products multiply. RC_OPERANDS_AUTO takes float16, except in
 * a family whose activations overflow it. */
enum { RC_OPERANDS_AUTO, RC_OPERANDS_FLOAT16, RC_OPERANDS_BFLOAT16 };
/* These values choose where speculative decoding gets its draft tokens. SUFFIX copies earlier text,
 * DRAFT uses the model in rc_engine_options.draft or else the checkpoint's own MTP head, and AUTO
 * uses whichever drafter pays. */
enum { RC_SPECULATION_AUTO, RC_SPECULATION_OFF, RC_SPECULATION_SUFFIX, RC_SPECULATION_DRAFT };
/* These values say whether stop strings are matched in the answer alone, or in the thinking too. */
enum { RC_STOP_IN_ANSWER, RC_STOP_ANYWHERE };
/* A governor that fires either lands the thought, or ends the run as pruned and frees its pages. */
enum { RC_ACTION_LAND, RC_ACTION_PRUNE };
/* These values choose the distribution that log-probabilities describe: the model's own, or the one
 * that the token was drawn from. */
enum { RC_LOGPROBS_RAW, RC_LOGPROBS_PROCESSED };
enum { RC_LOG_INFO, RC_LOG_WARNING };

typedef struct rc_tokens {
  const rc_token* ids;
  size_t count;
} rc_tokens;

/* This pairs a token with a number, which is a logit bias or a log-probability. */
typedef struct rc_token_value {
  rc_token token;
  float value;
} rc_token_value;

/* This is one of a model's tensors, under its name in transformers. `dl_tensor` points to a
 * DLTensor of DLPack, on the CPU or a GPU. No later release will add fields to this struct. */
typedef struct rc_tensor {
  const char* name;
  const void* dl_tensor;
} rc_tensor;

/* An item is one key of a call to a remote store, with the memory for its value. The stored value
 * is the bytes of `body` followed by those of `trailer`. No later release will add fields to this
 * struct. */
typedef struct rc_remote_item {
  const char* key;
  void* body;
  size_t body_bytes;
  void* trailer;
  size_t trailer_bytes;
  /* The callback sets this to report the item's outcome, as remote_store.h describes. */
  int32_t done;
} rc_remote_item;

/* A remote store's callback returns null on success. If the store cannot be reached, the callback
 * returns an error message, which must stay valid until the same thread next calls a callback. */
typedef const char* (*rc_remote_call)(void* context, rc_remote_item* items, size_t count);

/* A remote store is a key-value store through which engines share pages of KV cache. remote_store.h
 * says what each callback must do. The engine calls the callbacks from several threads at once,
 * until rc_engine_free() returns, and passes `context` to each. */
typedef struct rc_remote_store {
  size_t size;
  void* context;
  /* A store that makes no progress for this long is left alone until it answers again. */
  double timeout_seconds;
  rc_remote_call exists, get, put, remove;
  /* `register_memory` and `unregister_memory` may be null. A store that uses RDMA can set them to
   * learn which memory the items will lie in. */
  const char* (*register_memory)(void* context, void* memory, size_t bytes);
  void (*unregister_memory)(void* context, void* memory, size_t bytes);
} rc_remote_store;

typedef struct rc_engine_options {
  size_t size;
  /* The device is "cpu", "cuda" or a numbered GPU such as "cuda:1". A list such as "cuda:0,1"
   * splits the model across those GPUs. "auto" takes the first GPU if that can be used, and
   * otherwise the CPU. */
  const char* device;
  /* This names a folder for the pages that leave memory. If it is null, there is no disk cache. */
  const char* disk_cache;
  /* This names the folder of a smaller model with the same vocabulary, or of an EAGLE-3 head, for
   * speculative decoding. It may be null. */
  const char* draft;
  /* This is the size of the device's KV pool. With RC_UNSET, the engine chooses the size. */
  int64_t kv_cache_bytes;
  /* This is host memory for the pages that leave a GPU. With RC_UNSET, the engine chooses the
   * size. */
  int64_t host_cache_bytes;
  int64_t disk_cache_bytes;
  /* With RC_UNSET, the engine starts a thread for each core that the process may use. */
  int32_t threads;
  /* Unless it is RC_UNSET, this binds the host cache to a NUMA node. */
  int32_t host_numa_node;
  /* One step computes at most this many prompt tokens beside its decoding. With RC_UNSET, the limit
   * is 128 on the CPU and 1,024 on a GPU. */
  int32_t prefill_chunk;
  /* At most this many runs advance together. The others wait their turn. */
  int32_t max_batch;
  /* At most this many runs wait to start. A call that would add more returns RC_ERROR_BUSY. */
  int32_t max_queue;
  /* `weights`, `kv_dtype` and `draft_weights` each take an RC_PRECISION_* value, but `kv_dtype` has
   * no int4. */
  int32_t weights;
  int32_t kv_dtype;
  int32_t draft_weights;
  /* This takes an RC_SPECULATION_* value. */
  int32_t speculation;
  /* Unless this is RC_UNSET, the engine shrinks thinking budgets while it is overloaded, but not
   * below this many tokens. */
  int32_t load_floor;
  /* The engine calls `log` from any thread, until rc_engine_free() returns. `context` is
   * `log_context`, and `level` is an RC_LOG_* value. The callback must not call this API. If `log`
   * is null, warnings go to stderr. */
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
  /* If this is null, the engine has no remote store. */
  const rc_remote_store* remote_store;
  /* This names the folder of a LoRA adapter to merge into the weights. It may be null. */
  const char* adapter;
  /* This takes an RC_OPERANDS_* value. The CPU ignores it. */
  int64_t operands;
} rc_engine_options;

/* This struct sets a run's thinking budget and markers. `budget` and `minimum` count the thinking
 * tokens that the path has produced in this turn, without the markers. */
typedef struct rc_thinking {
  size_t size;
  /* The thought is landed once it has this many tokens. With RC_UNSET, there is no budget. */
  int64_t budget;
  /* Until the thought has this many tokens, a token that would end it is replaced by `wait`. */
  int64_t minimum;
  /* The thought is landed in time to leave this many of max_tokens for the answer. With RC_UNSET,
   * no tokens are reserved, except that a request whose budget does not fit reserves a quarter of
   * its tokens, up to 1,024. */
  int64_t answer_tokens;
  /* `open` and `close` are the thinking markers. If their ids are null, the run uses its parent's
   * markers, which at a root are the model's. */
  rc_tokens open;
  rc_tokens close;
  /* These tokens are fed after the closing marker of a turn's first landing. */
  rc_tokens lead_in;
  /* These tokens replace a token that would end the thought before `minimum`. If the list is empty,
   * "Wait" is used. */
  rc_tokens wait;
  /* These tokens are fed before the closing marker of a turn's first landing. If the ids are null,
   * the engine feeds its own sentence, unless `open` or `close` is set. If the ids are not null and
   * the count is 0, no wrap-up is fed. */
  rc_tokens wrap_up;
} rc_thinking;

/* The loop governor detects repetition. It fires when, at a fraction `threshold` of the last
 * `window` positions, the n-gram of `ngram` tokens that ends there has occurred earlier in the
 * thought. */
typedef struct rc_loop_governor {
  size_t size;
  int32_t ngram;
  int32_t window;
  double threshold;
  /* In every governor, `action` takes an RC_ACTION_* value. */
  int64_t action;
} rc_loop_governor;

/* The confidence governor fires at the end of a reasoning step, if every bound that is set holds
 * for the mean over the last `window` tokens. rc_output defines entropy and confidence. A trend is
 * the mean over the last window minus the mean over the window before it. */
typedef struct rc_confidence_governor {
  size_t size;
  int32_t window;
  int32_t action;
  /* A bound that is NaN is not set. At least one of the five bounds must be set. */
  double entropy_below;
  double entropy_trend_below;
  double confidence_above;
  double confidence_below;
  double confidence_trend_below;
  /* This text ends a reasoning step. If it is empty, every token ends one. */
  const char* step;
} rc_confidence_governor;

/* The answer probe asks the model for its answer so far, each time it has thought for another
 * `every` tokens. A probe forks the path, closes the thought, feeds `cue`, and greedily decodes at
 * most `max_tokens` tokens. The governor fires when `agree` probes in a row return the same
 * answer, each with a probability of at least `certainty`. */
typedef struct rc_answer_probe {
  size_t size;
  /* With RC_UNSET, probes are 64 tokens apart at first, and further apart as the thought grows. */
  int32_t every;
  int32_t agree;
  int32_t max_tokens;
  int32_t action;
  rc_tokens cue;
  double certainty;
} rc_answer_probe;

/* The value head is a linear classifier over the model's hidden state. At the end of each reasoning
 * step it computes sigmoid(dot(weights, hidden) + bias), where `hidden` is what rc_node_hidden()
 * would compute for `layer`. With RC_ACTION_LAND it fires at a value of at least `threshold`, and
 * with RC_ACTION_PRUNE at a value below `threshold`. */
typedef struct rc_value_head {
  size_t size;
  const float* weights;
  size_t weight_count;
  double bias;
  double threshold;
  int32_t layer;
  int32_t action;
  /* This text ends a reasoning step. If it is empty, every token ends one. */
  const char* step;
} rc_value_head;

typedef struct rc_run_options {
  size_t size;
  uint64_t seed;
  /* The index is mixed into the seed. Runs with equal paths, seeds, indices and options produce
   * equal tokens. */
  uint64_t index;
  /* With RC_UNSET, the run may fill the rest of the context. */
  int32_t max_tokens;
  int32_t min_tokens;
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t ignore_eos;
  /* This takes an RC_STOP_* value. */
  int32_t stop_scope;
  /* The output has this many of the likeliest tokens at each position, up to 1,024. */
  int32_t top_logprobs;
  /* A run with a higher priority goes first within its namespace. */
  int32_t priority;
  /* If this is not 0, the run records each token's entropy and confidence. */
  int32_t signals;
  const rc_token_value* logit_bias;
  size_t logit_bias_count;
  const char* const* stop;
  size_t stop_count;
  rc_tokens stop_token_ids;
  /* `thinking` and each of the four governors may be null. The first governor to fire acts. */
  const rc_thinking* thinking;
  const rc_loop_governor* loop;
  const rc_confidence_governor* confidence;
  const rc_answer_probe* answer_probe;
  const rc_value_head* value_head;
  /* This takes an RC_LOGPROBS_* value. */
  int64_t logprobs_mode;
} rc_run_options;

/* Each _init function fills a struct with its defaults. `size` must be the sizeof of that
 * struct. */
RC_PUBLIC rc_status rc_engine_options_init(rc_engine_options* options, size_t size);
RC_PUBLIC rc_status rc_remote_store_init(rc_remote_store* store, size_t size);
RC_PUBLIC rc_status rc_thinking_init(rc_thinking* thinking, size_t size);
RC_PUBLIC rc_status rc_loop_governor_init(rc_loop_governor* governor, size_t size);
RC_PUBLIC rc_status rc_confidence_governor_init(rc_confidence_governor* governor, size_t size);
RC_PUBLIC rc_status rc_answer_probe_init(rc_answer_probe* probe, size_t size);
RC_PUBLIC rc_status rc_value_head_init(rc_value_head* head, size_t size);
/* Fills `options` with the sampling defaults of the model's generation_config.json, and with a new
 * random seed. */
RC_PUBLIC rc_status rc_run_options_init(const rc_engine* engine, rc_run_options* options,
                                        size_t size);

/* ---- Results ---- */

enum {
  RC_FINISH_NONE,
  RC_FINISH_EOS,
  RC_FINISH_STOP,
  RC_FINISH_LENGTH,
  RC_FINISH_CANCELLED,
  RC_FINISH_PRUNED,
  RC_FINISH_CAPACITY
};
enum {
  RC_THINKING_END_NONE,
  RC_THINKING_END_NATURAL,
  RC_THINKING_END_BUDGET,
  RC_THINKING_END_LOOP,
  RC_THINKING_END_CONVERGED,
  RC_THINKING_END_REQUESTED,
  RC_THINKING_END_LOAD
};
enum {
  RC_GOVERNOR_NONE,
  RC_GOVERNOR_BUDGET,
  RC_GOVERNOR_LOOP,
  RC_GOVERNOR_CONFIDENCE,
  RC_GOVERNOR_ANSWER_PROBE,
  RC_GOVERNOR_VALUE_HEAD,
  RC_GOVERNOR_QUOTA,
  RC_GOVERNOR_LOAD
};

typedef struct rc_text {
  const char* data;
  /* The length does not count the final zero byte. */
  size_t bytes;
} rc_text;

/* A delta is one piece of a run's stream, as rc_run_read() returns it. Concatenating a field over
 * all the pieces yields the rc_output field of the same name. */
typedef struct rc_delta {
  /* `text` is the answer and `reasoning` is the thinking. The answer is cut at a stop. */
  rc_text text;
  rc_text reasoning;
  rc_tokens tokens;
  /* This has the log-probability of each token. It is null if the tokens were supplied by the
   * caller instead of sampled. */
  const float* logprobs;
  /* This has the likeliest tokens at each position, best first, as [token][top_count]. */
  const rc_token_value* top_logprobs;
  size_t top_count;
  /* This is 1 if the run has ended and this is its final piece, and 0 otherwise. */
  int32_t last;
} rc_delta;

/* An output describes the tokens of one node or run, without those of its ancestors. The fields
 * that rc_delta also has mean the same here. The caller frees it with rc_output_free(). */
typedef struct rc_output {
  rc_text text;
  rc_text reasoning;
  /* This is the text of all the tokens, including markers, special tokens and stops. */
  rc_text raw_text;
  rc_tokens tokens;
  const float* logprobs;
  const rc_token_value* top_logprobs;
  size_t top_count;
  /* `entropies` and `confidences` have a value for each token, or are null if they were not
   * recorded. Entropy is in nats. Confidence is minus the mean of the 20 largest
   * log-probabilities. */
  const float* entropies;
  const float* confidences;
  /* These are the indices in `tokens` of those that a governor fed in place of sampling. */
  const int32_t* forced_indices;
  size_t forced_count;
  /* This RC_FINISH_* value says why the run ended. */
  int32_t finish_reason;
  /* This RC_THINKING_END_* value says why the thought closed. */
  int32_t thinking_end;
  /* This RC_GOVERNOR_* value names the last governor that landed, stopped or pruned the run. */
  int32_t governor;
  /* The struct Usage in results.h defines the five counts of tokens. */
  int32_t prompt_tokens;
  int32_t cached_tokens;
  int32_t completion_tokens;
  int32_t reasoning_tokens;
  int32_t probe_tokens;
  /* The seed is 0 if the tokens were supplied by the caller instead of sampled. */
  uint64_t seed;
  /* This has the version of the weights that drew each token. It is null when `logprobs` is. */
  const int32_t* weight_versions;
} rc_output;

/* This struct describes the loaded model and the resources that the engine has for it. Its strings
 * are valid until the engine is freed. */
typedef struct rc_info {
  const char* architecture;
  const char* device;
  /* Engines with equal arithmetic ids produce bit-identical results from the same checkpoint. */
  const char* arithmetic_id;
  int64_t threads, context_length, vocab_size, hidden_size, layers;
  int64_t weight_bytes, kv_cache_bytes, host_cache_bytes, disk_cache_bytes;
} rc_info;

/* This struct is a snapshot of the engine's counters, which the struct Stats in results.h defines.
 * `pages_live` and `pages_cached` are sums over the device, the host and the disk, and do not cover
 * the remote store. */
typedef struct rc_stats {
  int64_t pages_live, pages_cached, pages_free, page_tokens, page_bytes;
  int64_t pages_copied, pages_evicted;
  int64_t tokens_computed, tokens_recomputed, tokens_cached, tokens_generated;
  int64_t steps, suspensions, runs_running, runs_waiting;
  int64_t draft_tokens_proposed, draft_tokens_accepted, draft_pages_live;
  int64_t device_bytes, device_bytes_live, device_hits, host_bytes, host_bytes_live, host_hits;
  int64_t disk_bytes, disk_hits, disk_bytes_written, disk_errors, transfers_pending;
  int64_t remote_available, remote_hits, remote_bytes_written, remote_errors;
  int64_t tokens_replayed;
  int64_t weight_version, paused, asleep;
} rc_stats;

RC_PUBLIC void rc_output_free(const rc_output* output);

/* ---- The engine. A null namespace means "", and null options mean the defaults. ---- */

/* Loads config.json, the safetensors and the tokenizer's vocabulary from `folder`. The call blocks
 * until the model is loaded. */
RC_PUBLIC rc_status rc_engine_load(const char* folder, const rc_engine_options* options,
                                   rc_engine** engine);
/* Closes every tree and frees the model. The engine's nodes and runs can still be read. */
RC_PUBLIC void rc_engine_free(rc_engine* engine);
/* rc_engine_info() and rc_engine_stats() fill the first `size` bytes of the caller's struct, so
 * `size` should be the sizeof of that struct. */
RC_PUBLIC rc_status rc_engine_info(const rc_engine* engine, rc_info* info, size_t size);
RC_PUBLIC rc_status rc_engine_stats(const rc_engine* engine, rc_stats* stats, size_t size);
/* Decodes `tokens` and, as snprintf does, writes as much of the text as fits in `capacity` bytes,
 * with a final zero. Stores the length of the whole text in `*bytes`, unless `bytes` is null. */
RC_PUBLIC rc_status rc_engine_detokenize(const rc_engine* engine, const rc_token* tokens,
                                         size_t count, char* text, size_t capacity, size_t* bytes);
/* Starts a request that samples a continuation of `prompt`. A request is a tree with a single run,
 * and the tree closes when that run ends. */
RC_PUBLIC rc_status rc_engine_generate(rc_engine* engine, const rc_token* prompt, size_t count,
                                       const rc_run_options* options, const char* cache_namespace,
                                       rc_run** run);
/* Opens a new tree and starts the prefill of its prompt. rc_run_node() returns the tree's root. */
RC_PUBLIC rc_status rc_engine_open_tree(rc_engine* engine, const rc_token* prompt, size_t count,
                                        const char* cache_namespace, int32_t priority,
                                        rc_run** run);
/* Starts to compute a prompt's KV for other engines to fetch from the remote store.
 * rc_run_published_tokens() returns the run's result, which is also the one value that
 * rc_run_values() returns. */
RC_PUBLIC rc_status rc_engine_prefill(rc_engine* engine, const rc_token* prompt, size_t count,
                                      const char* cache_namespace, int32_t priority, rc_run** run);
/* Starts `count` runs that each sample a child of `node`, and stores them in `runs`, which must
 * have room for `count` handles. Either all the runs start or none does. Child i samples with the
 * index `options->index + i`. */
RC_PUBLIC rc_status rc_engine_expand(rc_engine* engine, const rc_node* node, size_t count,
                                     const rc_run_options* options, rc_run** runs);
/* Loads a tree that rc_tree_save() wrote, and returns its root. The file holds no KV, so a node's
 * KV is found in the cache or computed when the node is next used. */
RC_PUBLIC rc_status rc_engine_load_tree(rc_engine* engine, const char* path, rc_node** root);
/* rc_engine_set_quota() sets how many more tokens the namespace may generate, and rc_engine_quota()
 * returns how many are left. In both, RC_UNSET means that there is no limit. */
RC_PUBLIC rc_status rc_engine_set_quota(rc_engine* engine, const char* cache_namespace,
                                        int64_t tokens);
RC_PUBLIC rc_status rc_engine_quota(const rc_engine* engine, const char* cache_namespace,
                                    int64_t* tokens);
/* Frees the pages in memory that no node or run holds. */
RC_PUBLIC rc_status rc_engine_clear_cache(rc_engine* engine);

/* ---- Training. Each of these but rc_engine_resume() waits for the step in flight. ---- */

/* These two replace the weights, from a checkpoint's or a LoRA adapter's folder, or from all of the
 * model's tensors. Trees and runs keep their tokens. A tensor that is missing, misshapen or not
 * finite changes nothing, and the error names it. Work on a GPU that writes the tensors must have
 * ended, or be on the default stream. Later tokens record `version`, which with RC_UNSET rises by
 * 1. */
RC_PUBLIC rc_status rc_engine_update_from_folder(rc_engine* engine, const char* folder,
                                                 int32_t version);
RC_PUBLIC rc_status rc_engine_update_weights(rc_engine* engine, const rc_tensor* tensors,
                                             size_t count, int32_t version);
/* No step runs between these two calls. Runs can still be started, read and cancelled. */
RC_PUBLIC rc_status rc_engine_pause(rc_engine* engine);
RC_PUBLIC rc_status rc_engine_resume(rc_engine* engine);
/* Sleeping stops the steps too, frees the KV cache, and moves a GPU's weights to the host. If
 * `keep_weights` is 0 it frees them, and an update must come before rc_engine_wake(). */
RC_PUBLIC rc_status rc_engine_sleep(rc_engine* engine, int32_t keep_weights);
RC_PUBLIC rc_status rc_engine_wake(rc_engine* engine);

/* ---- Nodes ---- */

/* A node can always be read. Starting work on a node that is pruned, or whose tree is closed,
 * returns RC_ERROR_STATE. */

RC_PUBLIC void rc_node_free(rc_node* node);
/* Returns an id that is unique within the node's tree, so two handles into one tree refer to the
 * same node if their ids are equal. Returns 0 if `node` is null. */
RC_PUBLIC uint64_t rc_node_id(const rc_node* node);
/* Returns the node's own tokens and text, without those of its ancestors. */
RC_PUBLIC rc_status rc_node_output(const rc_node* node, const rc_output** output);
/* Stores a new handle to the node's parent in `*parent`, or null if the node is a root. */
RC_PUBLIC rc_status rc_node_parent(const rc_node* node, rc_node** parent);
/* rc_node_children() and rc_node_path() store the full number of items in `*count`, and write as
 * many of the first items as `capacity` allows. Each child that is written is a new handle. */
RC_PUBLIC rc_status rc_node_children(const rc_node* node, rc_node** children, size_t capacity,
                                     size_t* count);
RC_PUBLIC rc_status rc_node_path(const rc_node* node, rc_token* tokens, size_t capacity,
                                 size_t* count);
RC_PUBLIC rc_status rc_node_is_pruned(const rc_node* node, int32_t* pruned);
/* Starts a prefill of `tokens` after the node. rc_run_node() returns a new child that holds
 * them. */
RC_PUBLIC rc_status rc_node_append(const rc_node* node, const rc_token* tokens, size_t count,
                                   rc_run** run);
/* Returns a new sibling that has the first `count` of the node's own tokens. */
RC_PUBLIC rc_status rc_node_at(const rc_node* node, int32_t count, rc_node** sibling);
/* Starts a run whose values are the log-probability of each of `tokens`, as a continuation of the
 * node's path. rc_run_values() returns a run's values. */
RC_PUBLIC rc_status rc_node_score(const rc_node* node, const rc_token* tokens, size_t count,
                                  rc_run** run);
/* Starts a run whose values are the log-probabilities of the next token, over the whole
 * vocabulary. */
RC_PUBLIC rc_status rc_node_next_logprobs(const rc_node* node, rc_run** run);
/* Starts a run whose values are the hidden state of the path's last token at the input of `layer`.
 * Layer -1 selects the output of the final norm. */
RC_PUBLIC rc_status rc_node_hidden(const rc_node* node, int32_t layer, rc_run** run);
/* Ends every run in the node's subtree, and frees the pages that only the subtree used. Calling it
 * again is harmless. */
RC_PUBLIC rc_status rc_node_prune(const rc_node* node);

/* The rc_tree_ functions act on a whole tree, and take any of its nodes.
 *
 * rc_tree_set_quota() sets how many more tokens the tree may generate, and rc_tree_quota() returns
 * how many are left. In both, RC_UNSET means that there is no limit. */
RC_PUBLIC rc_status rc_tree_set_quota(const rc_node* node, int64_t tokens);
RC_PUBLIC rc_status rc_tree_quota(const rc_node* node, int64_t* tokens);
/* Writes the tree to a file, atomically. Runs that have not ended are left out. */
RC_PUBLIC rc_status rc_tree_save(const rc_node* node, const char* path);
/* Cancels all the runs of the tree, and leaves its pages cached. */
RC_PUBLIC rc_status rc_tree_close(const rc_node* node);

/* ---- Runs ---- */

/* Frees the handle. The run continues for as long as another handle keeps its tree open, so call
 * rc_run_cancel() first to end it. */
RC_PUBLIC void rc_run_free(rc_run* run);
enum { RC_UNTIL_END, RC_UNTIL_READABLE };
/* Waits until the run has ended or, with RC_UNTIL_READABLE, until it has ended or has tokens that
 * rc_run_read() has not returned. Returns RC_TIMED_OUT if `milliseconds` pass first. A negative
 * time means that there is no limit. */
RC_PUBLIC rc_status rc_run_wait(rc_run* run, int32_t until, int64_t milliseconds);
/* Returns the output that the run has produced since the last read, which may be empty. The handle
 * owns the delta, which is valid until the next read or until the handle is freed. If the run has
 * failed, reads return its last tokens, and then its error. */
RC_PUBLIC rc_status rc_run_read(rc_run* run, const rc_delta** delta);
/* Returns all of the run's output so far. */
RC_PUBLIC rc_status rc_run_output(const rc_run* run, const rc_output** output);
/* Returns a node with the tokens that the run has sampled so far. The run continues. */
RC_PUBLIC rc_status rc_run_snapshot(const rc_run* run, rc_node** node);
/* Closes the run's thinking at the next token, or as soon as thinking opens, so that an answer
 * follows. */
RC_PUBLIC rc_status rc_run_land(const rc_run* run);
/* Ends the run now. It is harmless to call this after the run has ended. */
RC_PUBLIC rc_status rc_run_cancel(const rc_run* run);
/* rc_run_node() and rc_run_values() wait for the run to end, and return its result. The values are
 * valid until the run's handle is freed. */
RC_PUBLIC rc_status rc_run_node(const rc_run* run, rc_node** node);
RC_PUBLIC rc_status rc_run_values(rc_run* run, const float** values, size_t* count);
/* Waits for a run of rc_engine_prefill() to end, and returns how many of the prompt's tokens the
 * remote store has. */
RC_PUBLIC rc_status rc_run_published_tokens(const rc_run* run, int32_t* tokens);

/* ---- Events. One rc_events can serve any number of runs, of any engines. ---- */

RC_PUBLIC rc_status rc_events_create(rc_events** events);
RC_PUBLIC void rc_events_free(rc_events* events);
/* Returns a file descriptor that polls as readable while there are keys to take, or -1 if `events`
 * is null. The caller must not read or close the descriptor. */
RC_PUBLIC int rc_events_fd(const rc_events* events);
/* Makes the engine post `key` to `events` when the run has new tokens or has ended. The key is
 * posted once, and is not posted again until rc_run_read() has returned those tokens. A run's
 * handle can be watched only once. A key can still arrive after its run was freed, so use a number
 * as the key, and not a pointer. */
RC_PUBLIC rc_status rc_events_watch(rc_events* events, rc_run* run, uint64_t key);
/* Moves up to `capacity` of the posted keys into `keys`, oldest first, and stores their number in
 * `*count`. It does not block. */
RC_PUBLIC rc_status rc_events_take(rc_events* events, uint64_t* keys, size_t capacity,
                                   size_t* count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */
