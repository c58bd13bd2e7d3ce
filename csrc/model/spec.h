#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace reasoning_core {

class Fields;

constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxHeadDim = 512;

// Every kind of RoPE comes down to this.
struct Rope {
  std::vector<float> frequencies;  // [head_dim / 2], radians a position
  float magnitude = 1;             // Multiplies both cosine and sine.
};

// The shape of a decoder-only transformer. Families differ only in these fields.
struct ModelSpec {
  std::string architecture;
  int vocab_size = 0;
  int hidden_size = 0;
  int mlp_size = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int context_length = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  Rope rope;
  std::vector<bool> layer_has_rope;  // [layers]

  int group_size() const { return heads / kv_heads; }
  int query_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  // How many weights the layers' matrices have, and the output matrix.
  double layer_weights() const {
    return 1.0 * layers * hidden_size * (2.0 * query_size() + 2.0 * kv_size() + 3.0 * mlp_size);
  }
  double head_weights() const { return 1.0 * vocab_size * hidden_size; }
};

// Reads a config.json as transformers does, and refuses by name what the engine cannot run.
ModelSpec read_model_spec(const std::filesystem::path& config_path);
ModelSpec read_model_spec(const Fields& config);

}  // namespace reasoning_core
