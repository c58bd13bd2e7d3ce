/* Samples four answers to one prompt, and serves their streams from a poll() loop.
 *
 *   stream MODEL_FOLDER TOKEN_ID...
 *
 * The first answer goes to stderr as it comes. At the end, stdout gets each answer's ids. */
#include <poll.h>
#include <reasoning_core/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kAnswers = 4 };

static void check(rc_status status) {
  if (status == RC_OK) return;
  fprintf(stderr, "error: %s\n", rc_last_error());
  exit(1);
}

static void log_line(void* context, int32_t level, const char* message) {
  fprintf(context, "%s: %s\n", level == RC_LOG_WARNING ? "warning" : "info", message);
}

static rc_engine* load(const char* folder) {
  rc_engine_options options;
  check(rc_engine_options_init(&options, sizeof options));
  options.log = log_line;
  options.log_context = stderr;
  rc_engine* engine;
  check(rc_engine_load(folder, &options, &engine));
  return engine;
}

static rc_node* compute_prompt(rc_engine* engine, char** words, size_t count) {
  rc_token* prompt = malloc(count * sizeof *prompt);
  if (!prompt) exit(1);
  for (size_t i = 0; i < count; ++i) prompt[i] = atoi(words[i]);
  rc_run* prefill;
  check(rc_engine_open_tree(engine, prompt, count, NULL, 0, &prefill));
  free(prompt);
  rc_node* root;
  check(rc_run_node(prefill, &root));
  rc_run_free(prefill);
  return root;
}

static void start_answers(rc_engine* engine, const rc_node* root, rc_run** runs) {
  rc_thinking thinking;
  check(rc_thinking_init(&thinking, sizeof thinking));
  thinking.budget = 24;
  rc_run_options options;
  check(rc_run_options_init(engine, &options, sizeof options));
  options.max_tokens = 48;
  options.temperature = 0.7F;
  options.seed = 7;
  options.thinking = &thinking;
  check(rc_engine_expand(engine, root, kAnswers, &options, runs));
}

/* A server would poll its sockets here too. */
static void serve(rc_run** runs) {
  rc_events* events;
  check(rc_events_create(&events));
  for (int i = 0; i < kAnswers; ++i) check(rc_events_watch(events, runs[i], i));
  for (int open = kAnswers; open > 0;) {
    struct pollfd ready = {rc_events_fd(events), POLLIN, 0};
    poll(&ready, 1, -1);
    uint64_t keys[kAnswers];
    size_t count;
    check(rc_events_take(events, keys, kAnswers, &count));
    for (size_t i = 0; i < count; ++i) {
      const rc_delta* delta;
      check(rc_run_read(runs[keys[i]], &delta));
      if (keys[i] == 0) fprintf(stderr, "%s%s", delta->reasoning.data, delta->text.data);
      open -= delta->last;
    }
  }
  fputc('\n', stderr);
  rc_events_free(events);
}

static void print_ids(const rc_run* run) {
  const rc_output* output;
  check(rc_run_output(run, &output));
  for (size_t i = 0; i < output->tokens.count; ++i) printf("%d ", output->tokens.ids[i]);
  putchar('\n');
  rc_output_free(output);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL_FOLDER TOKEN_ID...\n", argv[0]);
    return 2;
  }
  rc_engine* engine = load(argv[1]);
  rc_node* root = compute_prompt(engine, argv + 2, argc - 2);
  rc_run* runs[kAnswers];
  start_answers(engine, root, runs);
  serve(runs);
  for (int i = 0; i < kAnswers; ++i) {
    print_ids(runs[i]);
    rc_run_free(runs[i]);
  }
  rc_node_free(root);
  rc_engine_free(engine);
  return 0;
}
