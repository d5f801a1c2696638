// A single-precision signal and its dictionary, restated in double precision.
// There the normal equations are accurate enough for all but atoms that only rounding tells apart.
#pragma once

#include "signals.h"

JAXDICT_BEGIN_TARGET

class Widened {
 public:
  // Each thread keeps a copy of the dictionary, and the rows of its Gram matrix that have been used.
  static bool fits(Index atoms, Index features) { return atoms * (atoms + 2 * features) <= 1 << 23; }

  Widened(Index atoms, Index features, Index width)
      : unit_(atoms * features), panels_(width * features), inverse_norms_(width), gram_(atoms * width),
        gram_ready_(atoms), entries_(features), observed_(features), mask_factors_(width), correlations_(width),
        feature_scratch_(features), row_scratch_(width) {}

  // It lasts until the next call.
  const Signal<double>& of(const Signal<float>& narrow) {
    if (source_ != narrow.unit) copy_dictionary(narrow);
    const Index features = narrow.features, width = narrow.width;
    std::copy_n(narrow.entries, features, entries_.data());
    Signal<double>& wide = signal_;
    wide.item = narrow.item;
    wide.atoms = narrow.atoms;
    wide.features = features;
    wide.width = width;
    wide.finite = narrow.finite;
    wide.scale = narrow.scale;
    wide.energy = dot(entries_.data(), entries_.data(), features);
    wide.entries = entries_;
    wide.observed = narrow.observed ? observed_.data() : nullptr;
    wide.mask_factors = narrow.observed ? mask_factors_.data() : nullptr;
    wide.correlations = correlations_;
    wide.unit = unit_;
    wide.panels = panels_;
    wide.inverse_norms = inverse_norms_;
    wide.gram = narrow.gram ? gram_.data() : nullptr;
    wide.gram_ready = gram_ready_;
    wide.feature_scratch = feature_scratch_;
    wide.row_scratch = row_scratch_;
    if (narrow.observed) {
      std::copy_n(narrow.observed, features, observed_.data());
      multiply_panels<1, true>(observed_.data(), 1, panels_.data(), features, width, mask_factors_.data());
      for (Index k = 0; k < width; ++k)
        mask_factors_[k] = narrow.mask_factors[k] > 0 ? 1 / std::sqrt(mask_factors_[k]) : 0;
    }
    wide.correlate(entries_, correlations_);
    return wide;
  }

 private:
  // The atoms are normalised again, since their norms are 1 only to single precision.
  void copy_dictionary(const Signal<float>& narrow) {
    const Index features = narrow.features;
    source_ = narrow.unit;
    std::copy_n(narrow.unit, narrow.atoms * features, unit_.data());
    std::fill_n(panels_.data(), narrow.width * features, 0.0);
    std::fill_n(inverse_norms_.data(), narrow.width, 0.0);
    std::fill_n(gram_ready_.data(), narrow.atoms, false);
    for (Index k = 0; k < narrow.atoms; ++k) {
      double* atom = unit_ + k * features;
      const double norm = std::sqrt(dot(atom, atom, features));
      if (!(norm > 0)) continue;
      inverse_norms_[k] = narrow.inverse_norms[k] / norm;
      for (Index f = 0; f < features; ++f) panels_[(k / kPanel * features + f) * kPanel + k % kPanel] = atom[f] /= norm;
    }
  }

  const float* source_ = nullptr;
  Scratch<double> unit_, panels_, inverse_norms_, gram_;
  Scratch<bool> gram_ready_;
  Scratch<double> entries_, observed_, mask_factors_, correlations_, feature_scratch_, row_scratch_;
  Signal<double> signal_{};
};

JAXDICT_END_TARGET
