// Packing: conversion to the words that a product reads, with a transpose where the source runs the other way.
#pragma once

#include "kernels/narrow.h"

namespace jax_xsmm {
namespace {

// Reads elements of type Source (uint16_t is bfloat16) as words of a format.
template <class Source, Format kFormat>
struct Reader {
  static constexpr int kPerWord = ElementsPerWord(kFormat), kBits = 32 / kPerWord;
  static constexpr uint32_t kFlip = kFormat == Format::kFlippedBytes ? 0x80808080 : 0;
  static constexpr bool kRoundsPairs = sizeof(Source) == 4 && kPerWord == 2;

  // One element in the low bits of each lane.
  template <class Lanes>
  static Words Elements(const Source* from, Lanes lanes) {
    if constexpr (sizeof(Source) == 1) {
      const Words bytes = Widen(Load<Bytes>(from, lanes));
      return Source(-1) < 0 && kPerWord == 2 ? ((bytes ^ 0x80) - 0x80) & 0xFFFF : bytes;
    } else if constexpr (kFormat == Format::kF32) {
      return Words(LoadFloats(from, lanes));
    } else if constexpr (sizeof(Source) == 2) {
      return Widen(Load<Halves>(from, lanes));
    } else {
      return RoundToUpperHalf(LoadFloats(from, lanes)) & 0xFFFF0000;
    }
  }

  // One word for each of several neighbouring outer indices, of which `depth` elements remain.
  template <class Lanes>
  static Words Across(const Source* from, Index stride, Index depth, Lanes lanes) {
    if constexpr (kRoundsPairs) {
      return ToPairs(LoadFloats(from, lanes), depth > 1 ? LoadFloats(from + stride, lanes) : Vec{});
    } else {
      Words words = Elements(from, lanes);
      for (int i = 1; i < kPerWord; ++i) {
        if (i < depth) words |= Elements(from + i * stride, lanes) << (i * kBits);
      }
      return words ^ kFlip;  // Flipped padding is harmless: the other operand's is zero.
    }
  }

  // The same for kPerWord vectors of outer indices, and a whole word.
  static void AcrossMany(const Source* from, Index stride, Words (&words)[kPerWord]) {
    if constexpr (sizeof(Source) * kPerWord == kWordBytes && requires { InterleaveRows(words); }) {
      for (int i = 0; i < kPerWord; ++i) words[i] = Load<Words>(from + i * stride) ^ kFlip;
      InterleaveRows(words);
    } else {
      for (int i = 0; i < kPerWord; ++i) words[i] = Across(from + i * kLanes, stride, kPerWord, Whole{});
    }
  }

  // Consecutive words of one outer index.
  static Words Along(const Source* from, Index depth) {
    const bool whole = depth >= kLanes * kPerWord;
    if constexpr (kPerWord == 1) {
      return whole ? Elements(from, Whole{}) : Elements(from, int(depth));
    } else if constexpr (sizeof(Source) * kPerWord == kWordBytes) {
      return (whole ? Load<Words>(from) : Load<Words>(from, int(depth))) ^ kFlip;
    } else if constexpr (kRoundsPairs) {
      if (whole) return ToBfloat16s(LoadFloats(from, Whole{}), LoadFloats(from + kLanes, Whole{}));
      const Vec high = depth > kLanes ? LoadFloats(from + kLanes, int(depth - kLanes)) : Vec{};
      return ToBfloat16s(LoadFloats(from, int(Min(depth, kLanes))), high);
    } else {
      if (whole) return Join(ToHalves(Elements(from, Whole{})), ToHalves(Elements(from + kLanes, Whole{})));
      const Words high = depth > kLanes ? Elements(from + kLanes, int(depth - kLanes)) : Words{};
      return Join(ToHalves(Elements(from, int(Min(depth, kLanes)))), ToHalves(high));
    }
  }
};

template <class Source, Format kFormat>
[[gnu::flatten]] void PackAs(const Pack& arguments) {
  using Read = Reader<Source, kFormat>;
  constexpr Index kPerWord = Read::kPerWord, kRowsAhead = 8;
  const Pack pack = arguments;  // A copy, which the stores cannot alias.
  const Source* const from = pack.from.as<Source>();
  const Index words = CeilDiv(pack.depth, kPerWord);
  const auto in_panel = [&](Index outer, Index word) {
    return pack.to + outer / kPanel * pack.to_stride + word * kPanelRowBytes + outer % kPanel * kWordBytes;
  };
  const auto in_row = [&](Index outer, Index word) { return pack.to + outer * pack.to_stride + word * kWordBytes; };
  const auto along = [&](Index outer, Index word) {
    return Read::Along(from + outer * pack.outer_stride + word * kPerWord, pack.depth - word * kPerWord);
  };
  const auto across = [&](Index outer, Index word, auto lanes) {
    const Source* first = from + word * kPerWord * pack.depth_stride + outer;
    return Read::Across(first, pack.depth_stride, pack.depth - word * kPerWord, lanes);
  };
  // The hardware does not fetch across rows that lie a page or more apart.
  const auto fetch = [&](Index outer, Index word) {
    for (Index i = 0; i < kPerWord; ++i) Fetch(from + (word * kPerWord + i) * pack.depth_stride + outer);
  };

  const bool runs_along_depth = pack.depth_stride == 1 && (pack.outer_stride != 1 || !pack.to_panels);
  if (runs_along_depth && !pack.to_panels) {
    // Rows may be very short, so all that can be is settled outside the loops.
    constexpr Index kVector = kLanes * kPerWord;
    const Index whole = pack.depth / kVector * kVector, rest = pack.depth % kVector;
    const auto rows = [&](auto has_rest) {
      for (Index outer = 0; outer < pack.outer; ++outer) {
        const Source* const row = from + outer * pack.outer_stride;
        for (Index i = 0; i < whole; i += kVector) Store(in_row(outer, i / kPerWord), Read::Along(row + i, kVector));
        if (has_rest) Store(in_row(outer, whole / kPerWord), Read::Along(row + whole, rest));
      }
    };
    rest ? rows(Count<true>{}) : rows(Count<false>{});
  } else if (runs_along_depth) {
    ForEachVector(pack.outer, [&](Index outer, auto lanes) {
      ForEachVector(words, [&](Index word, auto count) {
        Words square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          Fetch(from + (outer + kLanes + i) * pack.outer_stride + word * kPerWord);
          square[i] = i < lanes ? along(outer + i, word) : Words{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i < count) Store(in_panel(outer, word + i), square[i]);
        }
      });
    });
  } else if (pack.to_panels) {
    constexpr Index kMany = kPerWord * kLanes, kLine = kLineBytes / sizeof(Source);
    constexpr Index kStep = kMany > kLine ? kMany : kLine;
    for (Index word = 0; word < words; ++word) {
      // Whole lines of whole words need no test.
      const Index plain = (word + 1) * kPerWord <= pack.depth ? pack.outer / kStep * kStep : 0;
      const Source* const row = from + word * kPerWord * pack.depth_stride;
      char* to = in_panel(0, word);
      for (Index outer = 0; outer < plain; outer += kStep, to += kStep / kPanel * pack.to_stride) {
        for (Index i = 0; i < kStep; i += kLine) fetch(outer + i, word + kRowsAhead / kPerWord);
#pragma GCC unroll 4
        for (Index first = 0; first < kStep; first += kMany) {
          Words many[kPerWord];
          Read::AcrossMany(row + outer + first, pack.depth_stride, many);
#pragma GCC unroll 4
          for (Index i = first; i < first + kMany; i += kLanes)
            Store(to + i / kPanel * pack.to_stride + i % kPanel * kWordBytes, many[(i - first) / kLanes]);
        }
      }
      ForEachVector(pack.outer - plain, [&](Index i, auto lanes) {
        if (i == 0) fetch(plain, word + kRowsAhead / kPerWord);
        Store(in_panel(plain + i, word), across(plain + i, word, lanes));
      });
    }
  } else {
    const bool far_apart = pack.depth_stride * sizeof(Source) >= 1024;
    ForEachVector(words, [&](Index word, auto count) {
      ForEachVector(pack.outer, [&](Index outer, auto lanes) {
        Words square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (far_apart && outer * sizeof(Source) % kLineBytes == 0) fetch(outer, word + kLanes + i);
          square[i] = i < count ? across(outer, word + i, lanes) : Words{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (i < lanes) Store(in_row(outer + i, word), square[i]);
        }
      });
    });
  }
}

void PackWords(const Pack& pack) {
  const bool f32 = pack.from.type == Type::kF32;
  switch (pack.format) {
    case Format::kF32:
      if (f32 && PackNarrow(pack)) return;
      return (f32 ? PackAs<float, Format::kF32> : PackAs<uint16_t, Format::kF32>)(pack);
    case Format::kRoundedF32:
      return (f32 ? PackAs<float, Format::kRoundedF32> : PackAs<uint16_t, Format::kF32>)(pack);
    case Format::kBf16Pairs:
      return (f32 ? PackAs<float, Format::kBf16Pairs> : PackAs<uint16_t, Format::kBf16Pairs>)(pack);
    case Format::kS16Pairs:
      return (pack.from.type == Type::kS8 ? PackAs<int8_t, Format::kS16Pairs>
                                          : PackAs<uint8_t, Format::kS16Pairs>)(pack);
    case Format::kBytes:
      return PackAs<uint8_t, Format::kBytes>(pack);
    case Format::kFlippedBytes:
      return PackAs<uint8_t, Format::kFlippedBytes>(pack);
  }
}

}  // namespace
}  // namespace jax_xsmm
