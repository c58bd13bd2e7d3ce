#include "backend/sensitivity.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <vector>

namespace reasoning_core {
namespace {

// This counts codes and scales. The rest of 5 bits is for the outputs' factors and for padding.
constexpr double kAverageBits = 4.88;
// The first layers' down projections write the few huge activations that attention rests on.
constexpr int kFirstLayers = 3;
constexpr double kHarmOfFirstDown = 2;
// One more bit halves the rounding error, and so removes three quarters of the harm.
constexpr double kHarmLeftByBit = 0.25;

// Returns the harm that 4 bits do to a matrix. The numbers are the KL divergences, in thousandths,
// that each role caused alone in SmolLM3-3B; docs/quantisation.md has the method. Gates and up
// projections do the least for their size, and must agree in order to share a product.
double harm_of(const ModelMatrix& matrix, int layers) {
  switch (matrix.role) {
    case MatrixRole::kHead:
      return 20;
    case MatrixRole::kValue:
      return 3.7 / layers;
    case MatrixRole::kOutput:
      return 2.4 / layers;
    case MatrixRole::kQuery:
      return 0.95 / layers;
    case MatrixRole::kKey:
      return 0.7 / layers;
    case MatrixRole::kDown:
      return 5.0 / layers + (matrix.layer < kFirstLayers ? kHarmOfFirstDown : 0);
    default:
      return 0;
  }
}

double size_of(const Linear& matrix) { return 1.0 * matrix.weight.rows * matrix.weight.columns; }

double bits_of(const Encoding& encoding) {
  const int scale_bits = 8 * scale_bytes(encoding.format.scales);
  return code_bits(encoding.format.codes) + 1.0 * scale_bits / std::max(1, encoding.scale_inputs);
}

// The matrices of a layer's experts, or of its heads, do one job between them. A team is such
// matrices, or else one matrix. Its members share the harm, and are widened together.
struct Team {
  const ModelMatrix* first;
  std::vector<const Linear*> members{};
  double size = 0;
};

// Returns the teams of the matrices that may be widened, in the order of their first members.
std::vector<Team> form_teams(std::span<const ModelMatrix> matrices,
                             const std::map<const Linear*, Encoding>& encodings) {
  std::vector<Team> teams;
  std::map<std::tuple<int, MatrixRole, bool>, std::size_t> places;
  for (const ModelMatrix& matrix : matrices) {
    if (encodings.at(matrix.linear).format != kInt4Format) continue;
    const auto [place, is_new] =
        places.try_emplace({matrix.layer, matrix.role, matrix.routed}, teams.size());
    if (is_new) teams.push_back({&matrix});
    teams[place->second].members.push_back(matrix.linear);
    teams[place->second].size += size_of(*matrix.linear);
  }
  return teams;
}

// An upgrade gives a team one more bit.
struct Upgrade {
  const Team* team;
  WeightFormat from, to;
};

}  // namespace

void widen_sensitive(std::span<const ModelMatrix> matrices,
                     std::map<const Linear*, Encoding>& encodings) {
  const int layers = std::ranges::max(matrices, {}, &ModelMatrix::layer).layer + 1;
  double spare_bits = 0;
  for (const ModelMatrix& matrix : matrices)
    spare_bits += size_of(*matrix.linear) * (kAverageBits - bits_of(encodings.at(matrix.linear)));
  const std::vector<Team> teams = form_teams(matrices, encodings);
  // These are in order of their gain for each bit, and then in the order of the matrices.
  std::multimap<double, Upgrade, std::greater<>> upgrades;
  for (const Team& team : teams) {
    const double gain = harm_of(*team.first, layers) / team.size;
    if (gain == 0) continue;
    upgrades.emplace(gain, Upgrade{&team, kInt4Format, kInt5Format});
    upgrades.emplace(gain * kHarmLeftByBit, Upgrade{&team, kInt5Format, kInt6Format});
  }
  for (const auto& [gain, upgrade] : upgrades) {
    const Team& team = *upgrade.team;
    if (encodings.at(team.first->linear).format != upgrade.from || team.size > spare_bits) continue;
    for (const Linear* member : team.members) encodings.at(member).format = upgrade.to;
    spare_bits -= team.size;
  }
}

}  // namespace reasoning_core
