/* The C API. It takes token ids, and gives ids and text. docs/embedding.md is the guide, and the
 * C++ headers beside this one say more about each option.
 *
 * - A function that can fail returns a status. It then leaves null in a handle that it was to give,
 *   and rc_last_error() says why.
 * - Any thread may call any function, except to free a handle that another thread is using. None
 *   waits for a step of the model unless it says so.
 * - Every handle and rc_output is freed once, in any order. Freeing null does nothing. A tree
 *   closes, and its runs end, when the last handle into it is freed.
 * - Nothing that is passed in is needed after the call, except what callbacks use.
 * - A struct that starts with `size` is set up by its _init function, which is told sizeof it.
 *   Later releases only add fields at the end, so a program keeps working without a rebuild.
 * - Text that comes back is UTF-8 and ends with a zero byte. A model can also write zero bytes.
 */
#pragma once

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */
#include <stddef.h>
#include <stdint.h>

#include "reasoning_core/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t rc_token;
typedef struct rc_engine rc_engine;
typedef struct rc_node rc_node;     /* An immutable stretch of tokens in a tree. */
typedef struct rc_run rc_run;       /* Work in progress. It always ends. */
typedef struct rc_events rc_events; /* Tells an event loop which runs to read. */

typedef enum rc_status {
  RC_OK = 0,
  RC_TIMED_OUT = 1,       /* From rc_run_wait. The run goes on. */
  RC_ERROR_ARGUMENT = 2,  /* The call was wrong. Nothing changed. */
  RC_ERROR_NOT_FOUND = 3, /* A model's folder, or a file that it needs, is missing. */
  RC_ERROR_MODEL = 4,     /* The checkpoint is damaged or not supported. */
  RC_ERROR_CAPACITY = 5,  /* It can never fit the context or the memory. Nothing changed. */
  RC_ERROR_STATE = 6,     /* The node is pruned, its tree is closed, or the process has forked. */
  RC_ERROR_BUSY = 7,      /* The queue is full or the disk cache is in use. Try again later. */
  RC_ERROR_QUOTA = 8,     /* The tree or the namespace has no tokens left. Nothing changed. */
  RC_ERROR_STORAGE = 9,   /* A disk cache or a saved tree cannot be read or written. */
  RC_ERROR_DEVICE = 10,   /* The GPU is missing, unsuitable or gives wrong results. */
  RC_ERROR_INTERNAL = 11, /* A step failed and its runs ended. Unless a GPU faulted, go on. */
  RC_ERROR_MEMORY = 12    /* An allocation failed. */
} rc_status;

/* Of this thread's last call that failed. It is valid until another one does. */
RC_PUBLIC const char* rc_last_error(void);
/* Such as "0.1.0". */
RC_PUBLIC const char* rc_version(void);

/* ---- Options. RC_UNSET in an integer that allows it leaves the choice to the engine. ---- */

enum { RC_UNSET = -1 };
enum { RC_PRECISION_AUTO, RC_PRECISION_INT8 };
enum { RC_SPECULATION_AUTO, RC_SPECULATION_OFF, RC_SPECULATION_SUFFIX, RC_SPECULATION_DRAFT };
enum { RC_STOP_IN_ANSWER, RC_STOP_ANYWHERE };
enum { RC_ACTION_LAND, RC_ACTION_PRUNE };
enum { RC_LOG_INFO, RC_LOG_WARNING };

typedef struct rc_tokens {
  const rc_token* ids;
  size_t count;
} rc_tokens;

typedef struct rc_token_value {
  rc_token token;
  float value;
} rc_token_value;

/* A value is the bytes of `body` and then those of `trailer`. This struct never grows. */
typedef struct rc_remote_item {
  const char* key;
  void* body;
  size_t body_bytes;
  void* trailer;
  size_t trailer_bytes;
  int32_t done; /* The callback sets it. */
} rc_remote_item;

/* Returns null or, if the store cannot be reached, a message that lasts until this thread's next
 * call. */
typedef const char* (*rc_remote_call)(void* context, rc_remote_item* items, size_t count);

/* A store that engines share pages through. remote_store.h says what each callback must do. They
 * are called from several threads at once, until rc_engine_free returns. */
typedef struct rc_remote_store {
  size_t size;
  void* context;
  double timeout_seconds;
  rc_remote_call exists, get, put, remove;
  const char* (*register_memory)(void* context, void* memory,
                                 size_t bytes); /* These may be null. */
  void (*unregister_memory)(void* context, void* memory, size_t bytes);
} rc_remote_store;

typedef struct rc_engine_options {
  size_t size;
  const char* device;       /* "auto", "cpu", "cuda" or such as "cuda:1". */
  const char* disk_cache;   /* A folder, or null. */
  const char* draft;        /* The folder of a smaller model or an EAGLE-3 head, or null. */
  int64_t kv_cache_bytes;   /* May be RC_UNSET. */
  int64_t host_cache_bytes; /* May be RC_UNSET. */
  int64_t disk_cache_bytes;
  int32_t threads;        /* May be RC_UNSET. */
  int32_t host_numa_node; /* May be RC_UNSET. */
  int32_t prefill_chunk;  /* May be RC_UNSET. */
  int32_t max_batch;
  int32_t max_queue;
  int32_t weights; /* These three: RC_PRECISION_*. */
  int32_t kv_dtype;
  int32_t draft_weights;
  int32_t speculation; /* RC_SPECULATION_* */
  int32_t load_floor;  /* Unless RC_UNSET, thinking budgets shrink under load, down to this. */
  /* Called from any thread until rc_engine_free returns, with RC_LOG_*. It must not call this API.
   * If it is null, warnings go to stderr. */
  void (*log)(void* context, int32_t level, const char* message);
  void* log_context;
  const rc_remote_store* remote_store; /* May be null. */
} rc_engine_options;

typedef struct rc_thinking {
  size_t size;
  int64_t budget; /* May be RC_UNSET. */
  int64_t minimum;
  int64_t answer_tokens; /* May be RC_UNSET. */
  rc_tokens open;        /* These two: with null ids, the parent's or the model's markers. */
  rc_tokens close;
  rc_tokens lead_in;
  rc_tokens wait;
  rc_tokens wrap_up; /* With null ids, the engine's own. With ids and a count of 0, none. */
} rc_thinking;

typedef struct rc_loop_governor {
  size_t size;
  int32_t ngram;
  int32_t window;
  double threshold;
  int64_t action; /* RC_ACTION_*, here and below. */
} rc_loop_governor;

typedef struct rc_confidence_governor {
  size_t size;
  int32_t window;
  int32_t action;
  double entropy_below; /* These five: NaN is no bound. At least one must be set. */
  double entropy_trend_below;
  double confidence_above;
  double confidence_below;
  double confidence_trend_below;
  const char* step;
} rc_confidence_governor;

typedef struct rc_answer_probe {
  size_t size;
  int32_t every;
  int32_t agree;
  int32_t max_tokens;
  int32_t action;
  rc_tokens cue;
} rc_answer_probe;

typedef struct rc_value_head {
  size_t size;
  const float* weights;
  size_t weight_count;
  double bias;
  double threshold;
  int32_t layer;
  int32_t action;
  const char* step;
} rc_value_head;

typedef struct rc_run_options {
  size_t size;
  uint64_t seed;
  uint64_t index;     /* Equal path, seed, index and options give equal tokens. */
  int32_t max_tokens; /* RC_UNSET is the rest of the context. */
  int32_t min_tokens;
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t ignore_eos;
  int32_t stop_scope; /* RC_STOP_* */
  int32_t top_logprobs;
  int32_t priority;
  int32_t signals; /* Records entropies and confidences. */
  const rc_token_value* logit_bias;
  size_t logit_bias_count;
  const char* const* stop;
  size_t stop_count;
  rc_tokens stop_token_ids;
  /* Each may be null. Of the governors, the first to fire acts. */
  const rc_thinking* thinking;
  const rc_loop_governor* loop;
  const rc_confidence_governor* confidence;
  const rc_answer_probe* answer_probe;
  const rc_value_head* value_head;
} rc_run_options;

RC_PUBLIC rc_status rc_engine_options_init(rc_engine_options* options, size_t size);
RC_PUBLIC rc_status rc_remote_store_init(rc_remote_store* store, size_t size);
RC_PUBLIC rc_status rc_thinking_init(rc_thinking* thinking, size_t size);
RC_PUBLIC rc_status rc_loop_governor_init(rc_loop_governor* governor, size_t size);
RC_PUBLIC rc_status rc_confidence_governor_init(rc_confidence_governor* governor, size_t size);
RC_PUBLIC rc_status rc_answer_probe_init(rc_answer_probe* probe, size_t size);
RC_PUBLIC rc_status rc_value_head_init(rc_value_head* head, size_t size);
/* With the defaults of the model's generation_config.json, and a seed that is drawn anew. */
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
  size_t bytes; /* Without the final zero. */
} rc_text;

/* A piece of a stream. The pieces join to the rc_output's fields of the same names. */
typedef struct rc_delta {
  rc_text text; /* The answer, cut at a stop. */
  rc_text reasoning;
  rc_tokens tokens;
  const float* logprobs;              /* [token]. Null if the tokens were given. */
  const rc_token_value* top_logprobs; /* [token][top_count], best first. */
  size_t top_count;
  int32_t last; /* The run has ended, and this is its final piece. */
} rc_delta;

typedef struct rc_output {
  rc_text text;
  rc_text reasoning;
  rc_text raw_text; /* With markers, special tokens and stops. */
  rc_tokens tokens;
  const float* logprobs;
  const rc_token_value* top_logprobs;
  size_t top_count;
  const float* entropies; /* These two: [token], or null if they were not recorded. */
  const float* confidences;
  const int32_t* forced_indices; /* Of the tokens that a governor fed. */
  size_t forced_count;
  int32_t finish_reason; /* RC_FINISH_* */
  int32_t thinking_end;  /* RC_THINKING_END_* */
  int32_t governor;      /* RC_GOVERNOR_* */
  int32_t prompt_tokens;
  int32_t cached_tokens;
  int32_t completion_tokens;
  int32_t reasoning_tokens;
  int32_t probe_tokens;
  uint64_t seed; /* 0 if the tokens were given. */
} rc_output;

/* The text is valid until the engine is freed. */
typedef struct rc_info {
  const char* architecture;
  const char* device;
  const char* arithmetic_id; /* Engines with equal ids give equal bits for one checkpoint. */
  int64_t threads, context_length, vocab_size, hidden_size, layers;
  int64_t weight_bytes, kv_cache_bytes, host_cache_bytes, disk_cache_bytes;
} rc_info;

typedef struct rc_stats {
  int64_t pages_live, pages_cached, pages_free, page_tokens, page_bytes;
  int64_t pages_copied, pages_evicted;
  int64_t tokens_computed, tokens_recomputed, tokens_cached, tokens_generated;
  int64_t steps, suspensions, runs_running, runs_waiting;
  int64_t draft_tokens_proposed, draft_tokens_accepted, draft_pages_live;
  int64_t device_bytes, device_bytes_live, device_hits, host_bytes, host_bytes_live, host_hits;
  int64_t disk_bytes, disk_hits, disk_bytes_written, disk_errors, transfers_pending;
  int64_t remote_available, remote_hits, remote_bytes_written, remote_errors;
} rc_stats;

RC_PUBLIC void rc_output_free(const rc_output* output);

/* ---- The engine. A null namespace is "", and null options are the defaults. ---- */

/* Loads config.json, the safetensors and the tokenizer's vocabulary, which takes a while. */
RC_PUBLIC rc_status rc_engine_load(const char* folder, const rc_engine_options* options,
                                   rc_engine** engine);
/* Closes every tree and frees the model. Nodes and runs can still be read. */
RC_PUBLIC void rc_engine_free(rc_engine* engine);
/* These two fill the first `size` bytes. */
RC_PUBLIC rc_status rc_engine_info(const rc_engine* engine, rc_info* info, size_t size);
RC_PUBLIC rc_status rc_engine_stats(const rc_engine* engine, rc_stats* stats, size_t size);
/* Gives the text's length, and writes as much as fits, with a final zero, as snprintf does. */
RC_PUBLIC rc_status rc_engine_detokenize(const rc_engine* engine, const rc_token* tokens,
                                         size_t count, char* text, size_t capacity, size_t* bytes);
/* Starts a plain request: a tree of one branch, which closes when it ends. */
RC_PUBLIC rc_status rc_engine_generate(rc_engine* engine, const rc_token* prompt, size_t count,
                                       const rc_run_options* options, const char* cache_namespace,
                                       rc_run** run);
/* Starts to compute a prompt. The run's node is the root of a new tree. */
RC_PUBLIC rc_status rc_engine_open_tree(rc_engine* engine, const rc_token* prompt, size_t count,
                                        const char* cache_namespace, int32_t priority,
                                        rc_run** run);
/* Starts to compute a prompt for other engines. The run's result is rc_run_published_tokens,
 * which is also its one value. */
RC_PUBLIC rc_status rc_engine_prefill(rc_engine* engine, const rc_token* prompt, size_t count,
                                      const char* cache_namespace, int32_t priority, rc_run** run);
/* Starts `count` children, all or none, and fills runs[count]. Child i uses `index + i`. */
RC_PUBLIC rc_status rc_engine_expand(rc_engine* engine, const rc_node* node, size_t count,
                                     const rc_run_options* options, rc_run** runs);
RC_PUBLIC rc_status rc_engine_load_tree(rc_engine* engine, const char* path, rc_node** root);
/* The tokens that the namespace may still generate. RC_UNSET is any number. */
RC_PUBLIC rc_status rc_engine_set_quota(rc_engine* engine, const char* cache_namespace,
                                        int64_t tokens);
RC_PUBLIC rc_status rc_engine_quota(const rc_engine* engine, const char* cache_namespace,
                                    int64_t* tokens);
/* Frees the pages in memory that no node or run holds. */
RC_PUBLIC rc_status rc_engine_clear_cache(rc_engine* engine);

/* ---- Nodes. Reading always works. Computing on one that is pruned or closed does not. ---- */

RC_PUBLIC void rc_node_free(rc_node* node);
/* Unique within its tree, so it tells whether two handles are of one node. 0 for null. */
RC_PUBLIC uint64_t rc_node_id(const rc_node* node);
RC_PUBLIC rc_status rc_node_output(const rc_node* node, const rc_output** output);
/* Gives null for a root. */
RC_PUBLIC rc_status rc_node_parent(const rc_node* node, rc_node** parent);
/* These two give the whole count, and write the first `capacity`. */
RC_PUBLIC rc_status rc_node_children(const rc_node* node, rc_node** children, size_t capacity,
                                     size_t* count);
RC_PUBLIC rc_status rc_node_path(const rc_node* node, rc_token* tokens, size_t capacity,
                                 size_t* count);
RC_PUBLIC rc_status rc_node_is_pruned(const rc_node* node, int32_t* pruned);
/* The run's node holds these tokens. */
RC_PUBLIC rc_status rc_node_append(const rc_node* node, const rc_token* tokens, size_t count,
                                   rc_run** run);
/* A new sibling with the first `count` of the node's own tokens. */
RC_PUBLIC rc_status rc_node_at(const rc_node* node, int32_t count, rc_node** sibling);
/* The run's values are each token's log-probability, were they to come next. */
RC_PUBLIC rc_status rc_node_score(const rc_node* node, const rc_token* tokens, size_t count,
                                  rc_run** run);
/* The run's values are the next token's log-probabilities, over the vocabulary. */
RC_PUBLIC rc_status rc_node_next_logprobs(const rc_node* node, rc_run** run);
/* The run's values are the last token's hidden state. Layer -1 is the output. */
RC_PUBLIC rc_status rc_node_hidden(const rc_node* node, int32_t layer, rc_run** run);
/* Ends the runs below, and frees the pages that only this subtree used. Twice is harmless. */
RC_PUBLIC rc_status rc_node_prune(const rc_node* node);

/* These take any node of the tree. Closing ends its runs and leaves its pages cached. */
RC_PUBLIC rc_status rc_tree_set_quota(const rc_node* node, int64_t tokens);
RC_PUBLIC rc_status rc_tree_quota(const rc_node* node, int64_t* tokens);
RC_PUBLIC rc_status rc_tree_save(const rc_node* node, const char* path);
RC_PUBLIC rc_status rc_tree_close(const rc_node* node);

/* ---- Runs ---- */

/* It goes on while another handle keeps its tree open. To end it, cancel it first. */
RC_PUBLIC void rc_run_free(rc_run* run);
enum { RC_UNTIL_END, RC_UNTIL_READABLE };
/* Waits for one of those. A negative time is no limit. */
RC_PUBLIC rc_status rc_run_wait(rc_run* run, int32_t until, int64_t milliseconds);
/* What has come since the last read, which may be nothing. It is valid until the next. A run that
 * failed gives its last tokens, and then its error. */
RC_PUBLIC rc_status rc_run_read(rc_run* run, const rc_delta** delta);
/* All of it so far. */
RC_PUBLIC rc_status rc_run_output(const rc_run* run, const rc_output** output);
/* A node with the tokens so far. The run goes on. */
RC_PUBLIC rc_status rc_run_snapshot(const rc_run* run, rc_node** node);
/* Closes its thinking at the next token, so that an answer follows. */
RC_PUBLIC rc_status rc_run_land(const rc_run* run);
/* Ends it now. Harmless after its end. */
RC_PUBLIC rc_status rc_run_cancel(const rc_run* run);
/* These two wait for the end. The values are valid until the run is freed. */
RC_PUBLIC rc_status rc_run_node(const rc_run* run, rc_node** node);
RC_PUBLIC rc_status rc_run_values(rc_run* run, const float** values, size_t* count);
/* Waits for a run of rc_engine_prefill to end, and gives the number of the prompt's tokens that the
 * remote store has. */
RC_PUBLIC rc_status rc_run_published_tokens(const rc_run* run, int32_t* tokens);

/* ---- Events. One rc_events can serve any number of runs, of any engines. ---- */

RC_PUBLIC rc_status rc_events_create(rc_events** events);
RC_PUBLIC void rc_events_free(rc_events* events);
/* It polls as readable while there are keys to take. Do not read it or close it. -1 for null. */
RC_PUBLIC int rc_events_fd(const rc_events* events);
/* From now on, `key` is posted once whenever the run has something new to read, its end included.
 * A key can still come after its run was freed, so use a number and not a pointer. */
RC_PUBLIC rc_status rc_events_watch(rc_events* events, rc_run* run, uint64_t key);
/* Takes up to `capacity` keys, without waiting. */
RC_PUBLIC rc_status rc_events_take(rc_events* events, uint64_t* keys, size_t capacity,
                                   size_t* count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */
