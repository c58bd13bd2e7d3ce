/* The C API, as a program sees it. tests/python/test_embedding.py builds it against an installed
 * copy, and gives it a random model and one that thinks "so b c d" and answers "OK". What it prints
 * is compared there with Python's results. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <reasoning_core/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                            \
  do {                                                                              \
    if (!(condition)) {                                                             \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, rc_last_error()); \
      exit(1);                                                                      \
    }                                                                               \
  } while (0)
#define OK(call) CHECK((call) == RC_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(rc_last_error(), words))

static const rc_token kPrompt[] = {1, 40, 41, 42, 43};
enum { kPromptLength = 5 };

static rc_engine* load(const char* folder) {
  rc_engine* engine;
  OK(rc_engine_load(folder, NULL, &engine));
  return engine;
}

static rc_run_options for_tokens(const rc_engine* engine, int count) {
  rc_run_options options;
  OK(rc_run_options_init(engine, &options, sizeof options));
  options.max_tokens = count;
  options.seed = 7;
  return options;
}

static rc_node* node_of(rc_run* run) {
  rc_node* node;
  OK(rc_run_node(run, &node));
  rc_run_free(run);
  return node;
}

static rc_node* open_root(rc_engine* engine) {
  rc_run* run;
  OK(rc_engine_open_tree(engine, kPrompt, kPromptLength, NULL, 0, &run));
  return node_of(run);
}

static const rc_output* generate(rc_engine* engine, const rc_run_options* options) {
  rc_run* run;
  const rc_output* output;
  OK(rc_engine_generate(engine, kPrompt, kPromptLength, options, NULL, &run));
  OK(rc_run_wait(run, RC_UNTIL_END, -1));
  OK(rc_run_output(run, &output));
  rc_run_free(run);
  return output;
}

static rc_stats stats_of(const rc_engine* engine) {
  rc_stats stats;
  OK(rc_engine_stats(engine, &stats, sizeof stats));
  return stats;
}

static int is_readable(const rc_events* events, int milliseconds) {
  struct pollfd ready = {rc_events_fd(events), POLLIN, 0};
  return poll(&ready, 1, milliseconds);
}

static void print_floats(const char* name, const float* values, size_t count) {
  printf("%s", name);
  for (size_t i = 0; i < count; ++i) printf(" %.17g", values[i]);
  putchar('\n');
}

static void print_values(const char* name, rc_run* run) {
  const float* values;
  size_t count;
  OK(rc_run_values(run, &values, &count));
  print_floats(name, values, count);
  rc_run_free(run);
}

static void test_every_sampling_option(rc_engine* engine) {
  const rc_token_value bias[] = {{50, 2.5F}, {2, -INFINITY}};
  rc_run_options options = for_tokens(engine, 40);
  options.index = 3;
  options.temperature = 0.9F;
  options.top_k = 30;
  options.top_p = 0.9F;
  options.min_p = 0.02F;
  options.repetition_penalty = 1.2F;
  options.presence_penalty = 0.3F;
  options.frequency_penalty = 0.6F;
  options.logit_bias = bias;
  options.logit_bias_count = 2;
  options.top_logprobs = 3;
  options.signals = 1;
  const rc_output* output = generate(engine, &options);
  CHECK(output->finish_reason == RC_FINISH_LENGTH && output->top_count == 3 && output->seed == 7);
  CHECK(output->prompt_tokens == kPromptLength && output->completion_tokens == 40);
  print_floats("logprobs", output->logprobs, output->tokens.count);
  print_floats("entropies", output->entropies, output->tokens.count);
  printf("last_top");
  for (int i = 3 * 39; i < 3 * 40; ++i) printf(" %d", output->top_logprobs[i].token);
  putchar('\n');
  rc_output_free(output);
}

static void test_trees(rc_engine* engine, const char* file) {
  rc_node *root = open_root(engine), *children[4], *other;
  const rc_run_options options = for_tokens(engine, 6);
  rc_run* runs[3];
  OK(rc_engine_expand(engine, root, 3, &options, runs));
  for (int i = 0; i < 3; ++i) rc_node_free(node_of(runs[i]));
  size_t count;
  OK(rc_node_children(root, NULL, 0, &count));
  CHECK(count == 3);
  OK(rc_node_children(root, children, 4, &count));
  CHECK(children[2] && !children[3]);
  OK(rc_node_parent(children[1], &other));
  CHECK(rc_node_id(other) == rc_node_id(root) && rc_node_id(root) != rc_node_id(children[1]));
  rc_node_free(other);
  OK(rc_node_parent(root, &other));
  CHECK(other == NULL);

  OK(rc_node_at(children[1], 2, &other));
  OK(rc_node_append(other, kPrompt + 1, 3, runs));
  rc_node_free(other);
  other = node_of(runs[0]);
  rc_token path[5] = {0, 0, 0, 0, -7};
  OK(rc_node_path(other, path, 4, &count));
  CHECK(count == kPromptLength + 2 + 3 && path[3] == 42 && path[4] == -7);
  OK(rc_node_score(other, kPrompt + 2, 3, runs));
  print_values("score", runs[0]);
  OK(rc_node_next_logprobs(other, runs));
  print_values("next", runs[0]);
  OK(rc_node_hidden(other, -1, runs));
  print_values("hidden", runs[0]);
  rc_node_free(other);

  int32_t pruned;
  OK(rc_node_prune(children[0]));
  OK(rc_node_is_pruned(children[0], &pruned));
  CHECK(pruned);
  FAILS(rc_engine_expand(engine, children[0], 2, &options, runs), RC_ERROR_STATE, "pruned");
  CHECK(!runs[0] && !runs[1]);
  int64_t left;
  OK(rc_tree_quota(root, &left));
  CHECK(left == RC_UNSET);
  OK(rc_tree_set_quota(root, 1));
  FAILS(rc_engine_expand(engine, root, 2, &options, runs), RC_ERROR_QUOTA, "quota");

  OK(rc_tree_save(root, file));
  OK(rc_engine_load_tree(engine, file, &other));
  OK(rc_node_children(other, NULL, 0, &count));
  CHECK(count == 4);
  rc_node_free(other);
  OK(rc_tree_close(root));
  CHECK(stats_of(engine).pages_live == 0);
  for (int i = 0; i < 3; ++i) rc_node_free(children[i]);
  rc_node_free(root);
}

static void test_thinking(rc_engine* thinker) {
  rc_run_options options = for_tokens(thinker, 30);
  const rc_output* output = generate(thinker, &options);
  CHECK(!strcmp(output->reasoning.data, "so b c d") && !strcmp(output->text.data, "OK"));
  CHECK(output->thinking_end == RC_THINKING_END_NATURAL && output->governor == RC_GOVERNOR_NONE);
  CHECK(output->finish_reason == RC_FINISH_EOS && output->text.bytes == 2);
  rc_output_free(output);

  const char* const stops[] = {"zz", " c"};
  options.stop = stops;
  options.stop_count = 2;
  options.stop_scope = RC_STOP_ANYWHERE;
  output = generate(thinker, &options);
  CHECK(!strcmp(output->reasoning.data, "so b") && output->finish_reason == RC_FINISH_STOP);
  rc_output_free(output);

  rc_thinking thinking;
  OK(rc_thinking_init(&thinking, sizeof thinking));
  thinking.budget = 2;
  options = for_tokens(thinker, 300);
  options.thinking = &thinking;
  output = generate(thinker, &options);
  CHECK(strstr(output->raw_text.data, "<think>so b\n\nI have to stop") && output->forced_count > 9);
  CHECK(!strcmp(output->text.data, "OK") && output->reasoning_tokens == 2);
  rc_output_free(output);

  const rc_token unused = 0;
  thinking.wrap_up.ids = &unused;
  output = generate(thinker, &options);
  CHECK(!strcmp(output->raw_text.data, "<think>so b</think>OK</s>"));
  CHECK(output->thinking_end == RC_THINKING_END_BUDGET && output->reasoning_tokens == 2);
  CHECK(output->forced_count == 1 && output->forced_indices[0] == 3);
  rc_output_free(output);
}

static void expect_governor(rc_engine* engine, const rc_run_options* options, int governor) {
  const rc_output* output = generate(engine, options);
  CHECK(output->governor == governor);
  rc_output_free(output);
}

static void test_governors(rc_engine* random, rc_engine* thinker) {
  rc_confidence_governor confidence;
  OK(rc_confidence_governor_init(&confidence, sizeof confidence));
  rc_run_options options = for_tokens(thinker, 30);
  options.confidence = &confidence;
  rc_run* run;
  FAILS(rc_engine_generate(thinker, kPrompt, 2, &options, NULL, &run), RC_ERROR_ARGUMENT, "bound");
  confidence.window = 2;
  confidence.entropy_below = 0.1;
  confidence.step = "";
  expect_governor(thinker, &options, RC_GOVERNOR_CONFIDENCE);

  rc_answer_probe probe;
  OK(rc_answer_probe_init(&probe, sizeof probe));
  probe.every = 1;
  probe.agree = 2;
  options = for_tokens(thinker, 30);
  options.answer_probe = &probe;
  expect_governor(thinker, &options, RC_GOVERNOR_ANSWER_PROBE);

  const float weights[64] = {0};
  rc_value_head head;
  OK(rc_value_head_init(&head, sizeof head));
  head.weights = weights;
  head.weight_count = 64;
  head.step = "b";
  options = for_tokens(thinker, 30);
  options.value_head = &head;
  expect_governor(thinker, &options, RC_GOVERNOR_NONE);
  head.bias = 5;
  expect_governor(thinker, &options, RC_GOVERNOR_VALUE_HEAD);

  const rc_token_value always = {50, 100};
  rc_loop_governor loop;
  OK(rc_loop_governor_init(&loop, sizeof loop));
  loop.ngram = 2;
  loop.window = 8;
  loop.action = RC_ACTION_PRUNE;
  options = for_tokens(random, 30);
  options.logit_bias = &always;
  options.logit_bias_count = 1;
  options.loop = &loop;
  expect_governor(random, &options, RC_GOVERNOR_LOOP);
}

/* One descriptor for two engines. Keys are taken one at a time, and never without news. */
static void test_events(rc_engine** engines) {
  enum { kRuns = 8 };
  rc_events* events;
  OK(rc_events_create(&events));
  rc_run* runs[kRuns];
  size_t tokens[kRuns] = {0}, bytes[kRuns] = {0}, count;
  for (int i = 0; i < kRuns; ++i) {
    rc_run_options options = for_tokens(engines[i % 2], 200);
    options.index = i;
    OK(rc_engine_generate(engines[i % 2], kPrompt, kPromptLength, &options, "a", &runs[i]));
    OK(rc_events_watch(events, runs[i], 100 + i));
  }
  FAILS(rc_events_watch(events, runs[0], 1), RC_ERROR_ARGUMENT, "already");
  for (int open = kRuns; open > 0;) {
    uint64_t key;
    const rc_delta* delta;
    CHECK(is_readable(events, 60000));
    OK(rc_events_take(events, &key, 1, &count));
    CHECK(count == 1);
    OK(rc_run_read(runs[key - 100], &delta));
    CHECK(delta->last || delta->tokens.count > 0);
    tokens[key - 100] += delta->tokens.count;
    bytes[key - 100] += delta->text.bytes;
    open -= delta->last;
  }
  CHECK(!is_readable(events, 0));
  rc_events_free(events);
  for (int i = 0; i < kRuns; ++i) {
    const rc_output* output;
    OK(rc_run_output(runs[i], &output));
    CHECK(output->tokens.count == tokens[i] && output->text.bytes == bytes[i]);
    rc_output_free(output);
    rc_run_free(runs[i]);
  }
}

static void test_cancelling(const char* folder) {
  rc_engine_options settings;
  OK(rc_engine_options_init(&settings, sizeof settings));
  settings.max_batch = 1;
  settings.threads = 1;
  rc_engine* engine;
  OK(rc_engine_load(folder, &settings, &engine));
  rc_run_options options = for_tokens(engine, RC_UNSET);
  options.ignore_eos = 1;
  /* The last stands behind the others' minutes of work. */
  enum { kRuns = 1000 };
  rc_node *root = open_root(engine), *snapshot;
  rc_run* runs[kRuns];
  OK(rc_engine_expand(engine, root, kRuns, &options, runs));
  rc_run* last = runs[kRuns - 1];
  CHECK(rc_run_wait(last, RC_UNTIL_READABLE, 1) == RC_TIMED_OUT);
  OK(rc_run_wait(runs[0], RC_UNTIL_READABLE, -1));
  OK(rc_run_snapshot(runs[0], &snapshot));
  OK(rc_run_land(runs[0]));
  OK(rc_run_cancel(last));
  OK(rc_run_wait(last, RC_UNTIL_END, 0));

  /* Handles outlive their engine. */
  rc_engine_free(engine);
  const rc_output* output;
  OK(rc_run_output(runs[kRuns - 2], &output));
  CHECK(output->finish_reason == RC_FINISH_CANCELLED);
  rc_output_free(output);
  OK(rc_node_output(snapshot, &output));
  for (int i = 0; i < kRuns; ++i) rc_run_free(runs[i]);
  FAILS(rc_node_append(root, kPrompt, 1, &last), RC_ERROR_STATE, "closed");
  rc_node_free(root);
  rc_node_free(snapshot);
  CHECK(output->tokens.count > 0 && output->finish_reason == RC_FINISH_NONE);
  rc_output_free(output);
}

static void test_sizes(rc_engine* engine) {
  struct {
    rc_run_options options;
    int64_t added_later;
  } later;
  memset(&later, 0xFF, sizeof later);
  OK(rc_run_options_init(engine, &later.options, sizeof later));
  later.options.max_tokens = 1;
  rc_output_free(generate(engine, &later.options));
  later.added_later = 1;
  rc_run* run;
  FAILS(rc_engine_generate(engine, kPrompt, 2, &later.options, NULL, &run), RC_ERROR_ARGUMENT,
        "does not have");
  rc_run_options blank = {0};
  FAILS(rc_engine_generate(engine, kPrompt, 2, &blank, NULL, &run), RC_ERROR_ARGUMENT, "_init");
  FAILS(rc_run_options_init(engine, &blank, sizeof(void*)), RC_ERROR_ARGUMENT, "sizeof");

  rc_stats earlier;
  earlier.page_bytes = -7;
  OK(rc_engine_stats(engine, &earlier, offsetof(rc_stats, page_bytes)));
  CHECK(earlier.page_tokens == 32 && earlier.page_bytes == -7);

  /* The first release's layouts, which every later one has to begin with. */
  CHECK(offsetof(rc_engine_options, log_context) == 104 &&
        offsetof(rc_run_options, value_head) == 160);
  CHECK(offsetof(rc_output, seed) == 152 && offsetof(rc_delta, last) == 72);
  CHECK(offsetof(rc_stats, transfers_pending) == 224 && offsetof(rc_info, disk_cache_bytes) == 88);
}

static void* fail_on_another_thread(void* unused) {
  CHECK(rc_last_error()[0] == '\0');
  FAILS(rc_node_prune(NULL), RC_ERROR_ARGUMENT, "node is null");
  return unused;
}

static void test_errors(rc_engine* engine, const char* folder) {
  rc_engine* missing = engine;
  FAILS(rc_engine_load("no such folder", NULL, &missing), RC_ERROR_NOT_FOUND, "no such folder");
  CHECK(missing == NULL);
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, fail_on_another_thread, NULL) &&
        !pthread_join(thread, NULL));
  CHECK(strstr(rc_last_error(), "no such folder"));

  rc_engine_options settings;
  OK(rc_engine_options_init(&settings, sizeof settings));
  settings.weights = 9;
  FAILS(rc_engine_load(folder, &settings, &missing), RC_ERROR_ARGUMENT, "weights");
  settings.weights = RC_PRECISION_INT8;
  settings.kv_cache_bytes = -5;
  FAILS(rc_engine_load(folder, &settings, &missing), RC_ERROR_ARGUMENT, "kv_cache_bytes");

  static rc_token too_long[9000];
  const rc_token stray = 1000000;
  rc_run* run;
  FAILS(rc_engine_generate(engine, too_long, 9000, NULL, NULL, &run), RC_ERROR_CAPACITY, "9000");
  FAILS(rc_engine_generate(engine, &stray, 1, NULL, NULL, &run), RC_ERROR_ARGUMENT, "1000000");
  FAILS(rc_engine_generate(engine, NULL, 1, NULL, NULL, &run), RC_ERROR_ARGUMENT, "prompt is null");
  FAILS(rc_engine_generate(engine, kPrompt, (size_t)-1, NULL, NULL, &run), RC_ERROR_ARGUMENT,
        "at most");
  FAILS(rc_engine_generate(engine, kPrompt, 1, NULL, NULL, NULL), RC_ERROR_ARGUMENT, "null");
  FAILS(rc_engine_generate(NULL, kPrompt, 1, NULL, NULL, &run), RC_ERROR_ARGUMENT,
        "engine is null");
  int64_t left;
  OK(rc_engine_set_quota(engine, "poor", 0));
  OK(rc_engine_quota(engine, "poor", &left));
  CHECK(left == 0);
  FAILS(rc_engine_generate(engine, kPrompt, 1, NULL, "poor", &run), RC_ERROR_QUOTA, "poor");
  rc_node* root;
  FAILS(rc_engine_load_tree(engine, folder, &root), RC_ERROR_STORAGE, folder);
}

static void test_text_and_info(rc_engine* engine) {
  char text[4] = "???";
  size_t bytes;
  OK(rc_engine_detokenize(engine, kPrompt, 2, text, 3, &bytes));
  CHECK(!strcmp(text, "<s") && bytes == 4);
  rc_info info;
  OK(rc_engine_info(engine, &info, sizeof info));
  CHECK(info.context_length == 8192 && !strcmp(info.device, "cpu"));
  CHECK(stats_of(engine).pages_cached > 0);
  OK(rc_engine_clear_cache(engine));
  CHECK(stats_of(engine).pages_cached == 0);
}

/* A store of a few values. */
static struct {
  char key[129];
  char* data;
} values[8];
static size_t value_count;
static pthread_mutex_t values_mutex = PTHREAD_MUTEX_INITIALIZER;
enum { kExists, kGet, kPut };

static const char* use_values(int action, rc_remote_item* items, size_t count) {
  pthread_mutex_lock(&values_mutex);
  for (rc_remote_item* item = items; item < items + count; ++item) {
    size_t i = 0;
    while (i < value_count && strcmp(values[i].key, item->key) != 0) ++i;
    if (action == kPut && i == value_count) {
      CHECK(++value_count <= 8);
      strcpy(values[i].key, item->key);
      values[i].data = malloc(item->body_bytes + item->trailer_bytes);
      memcpy(values[i].data, item->body, item->body_bytes);
      memcpy(values[i].data + item->body_bytes, item->trailer, item->trailer_bytes);
    } else if (action == kGet && i < value_count) {
      memcpy(item->body, values[i].data, item->body_bytes);
      memcpy(item->trailer, values[i].data + item->body_bytes, item->trailer_bytes);
    }
    item->done = i < value_count;
  }
  pthread_mutex_unlock(&values_mutex);
  return NULL;
}

#define REMOTE_CALL(name, result)                                               \
  static const char* name(void* context, rc_remote_item* items, size_t count) { \
    (void)items, (void)count;                                                   \
    return context ? context : (result);                                        \
  }
REMOTE_CALL(remote_exists, use_values(kExists, items, count))
REMOTE_CALL(remote_get, use_values(kGet, items, count))
REMOTE_CALL(remote_put, use_values(kPut, items, count))
REMOTE_CALL(remote_remove, NULL)

static void test_remote_store(const char* folder) {
  rc_remote_store store;
  OK(rc_remote_store_init(&store, sizeof store));
  rc_engine_options options;
  OK(rc_engine_options_init(&options, sizeof options));
  options.remote_store = &store;
  rc_engine* engine;
  FAILS(rc_engine_load(folder, &options, &engine), RC_ERROR_ARGUMENT, "needs exists");
  store.exists = remote_exists;
  store.get = remote_get;
  store.put = remote_put;
  store.remove = remote_remove;
  store.timeout_seconds = 600;
  const rc_token prompt[70] = {1};
  for (int turn = 0; turn < 3; ++turn) {
    store.context = turn == 2 ? "it is unplugged" : NULL;
    OK(rc_engine_load(folder, &options, &engine));
    rc_run* run;
    const float* published;
    size_t count;
    OK(rc_engine_prefill(engine, prompt, 70, NULL, 0, &run));
    OK(rc_run_values(run, &published, &count));
    CHECK(count == 1 && published[0] == (turn == 2 ? 0 : 64));
    int32_t tokens;
    OK(rc_run_published_tokens(run, &tokens));
    CHECK(tokens == (turn == 2 ? 0 : 64));
    CHECK(stats_of(engine).remote_hits == (turn == 1 ? 2 : 0));
    rc_run_free(run);
    rc_engine_free(engine);
  }
}

static void test_training(const char* folder) {
  rc_engine* engine = load(folder);
  rc_run_options options = for_tokens(engine, 2);
  options.temperature = 0;
  options.logprobs_mode = RC_LOGPROBS_PROCESSED;
  OK(rc_engine_pause(engine));
  OK(rc_engine_sleep(engine, 0));
  CHECK(stats_of(engine).paused == 1 && stats_of(engine).asleep == 1);
  FAILS(rc_engine_wake(engine), RC_ERROR_STATE, "update_weights");
  const rc_tensor empty = {"model.norm.weight", NULL};
  FAILS(rc_engine_update_weights(engine, &empty, 1, RC_UNSET), RC_ERROR_ARGUMENT, "norm.weight");
  FAILS(rc_engine_update_weights(engine, NULL, 0, RC_UNSET), RC_ERROR_MODEL, "embed_tokens");
  FAILS(rc_engine_update_from_folder(engine, folder, -2), RC_ERROR_ARGUMENT, "version");
  OK(rc_engine_update_from_folder(engine, folder, 40));
  OK(rc_engine_wake(engine));
  OK(rc_engine_resume(engine));
  const rc_output* output = generate(engine, &options);
  CHECK(output->weight_versions[1] == 40 && output->logprobs[1] == 0);
  rc_output_free(output);
  rc_engine_free(engine);
}

int main(int argc, char** argv) {
  CHECK(argc == 4);
  printf("version %s\n", rc_version());
  rc_engine* engines[] = {load(argv[1]), load(argv[2])};
  test_every_sampling_option(engines[0]);
  test_trees(engines[0], argv[3]);
  test_thinking(engines[1]);
  test_governors(engines[0], engines[1]);
  test_events(engines);
  test_cancelling(argv[1]);
  test_remote_store(argv[1]);
  test_training(argv[1]);
  test_sizes(engines[0]);
  test_errors(engines[0], argv[1]);
  test_text_and_info(engines[0]);
  CHECK(stats_of(engines[0]).pages_live == 0 && stats_of(engines[1]).pages_live == 0);
  rc_engine_free(engines[0]);
  test_thinking(engines[1]);
  rc_engine_free(engines[1]);
  return 0;
}
