#pragma once

#include <shardlib/interop/c/collectives.hpp>
#include <shardlib/parallel/activation_key.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribute.hpp>
#include <shardlib/parallel/sampler.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <variant>

namespace shardlib::detail::c {

/// An object of parallel/, with the group whose stream a null one stands for.
template <class Calls>
struct OnAxis {
  template <class... Options>
  explicit OnAxis(Group<Place> const& on, Options const&... options)
      : group{on}, calls{on, options...} {}

  /// Calls `work(stream, elements of each array...)`.
  template <class Work, class... Arrays>
  void visit(void* stream, Work const& work, Arrays const&... arrays) {
    CallStream const on{group, stream};
    std::visit([&](auto... elements) { work(on.get(), elements...); }, arrays...);
  }

  Group<Place> group;
  Calls calls;
};

template <>
struct Object<shardlib_redistributor> : OnAxis<Redistributor<Place>> {
  static constexpr std::string_view name = "shardlib_redistributor";
  using OnAxis::OnAxis;
};

template <>
struct Object<shardlib_split_lookup> : OnAxis<SplitLookup<Place>> {
  static constexpr std::string_view name = "shardlib_split_lookup";
  using OnAxis::OnAxis;
};

template <>
struct Object<shardlib_cross_entropy> : OnAxis<SplitCrossEntropy<Place>> {
  static constexpr std::string_view name = "shardlib_cross_entropy";
  using OnAxis::OnAxis;
};

template <>
struct Object<shardlib_split_sampler> : OnAxis<SplitSampler<Place>> {
  static constexpr std::string_view name = "shardlib_split_sampler";
  using OnAxis::OnAxis;
};

/// A tensor's elements, which must be of one of these types.
template <class... Types>
std::variant<std::span<Types>...> one_of(DLTensor const* tensor, char const* name) {
  AnyView const view = array_of(tensor, name);
  std::optional<std::variant<std::span<Types>...>> elements;
  auto const try_as = [&](auto zero) {
    if (view.dtype == dtype_of<decltype(zero)>) elements = elements_of<decltype(zero)>(view);
  };
  (try_as(Types{}), ...);
  if (elements) return *elements;
  throw UsageError("`", name, "` is ", view.dtype, ". Use one of ",
                   join(std::array{dtype_of<Types>...}), '.');
}

inline auto floats_of(DLTensor const* tensor, char const* name) {
  return one_of<float, bf16, fp16>(tensor, name);
}

inline auto ids_of(DLTensor const* tensor, char const* name) {
  return one_of<std::int32_t, std::int64_t>(tensor, name);
}

inline std::span<float> fp32_or_none(DLTensor const* tensor, char const* name) {
  return tensor == nullptr ? std::span<float>{} : std::get<0>(one_of<float>(tensor, name));
}

inline Shape extents_of(int ndim, std::int64_t const* extents) {
  return Shape{list_of(extents, static_cast<std::size_t>(Shape::origin(ndim).ndim()), "shape")};
}

inline ActivationLayout activation_layout(int kind, int dim) {
  if (kind == SHARDLIB_ACTIVATION_SPLIT) return layout::split(dim);
  if (kind == SHARDLIB_ACTIVATION_REPLICATED && dim == 0) return layout::replicated;
  if (kind == SHARDLIB_ACTIVATION_PARTIAL && dim == 0) return layout::partial;
  throw UsageError("there is no shardlib_activation_layout ", kind, " on dimension ", dim,
                   ". Set both `from` and `to`, and give a dimension only for a split.");
}

/// Collective. It also checks that there is somewhere to put the new handle.
inline SplitVocabulary vocabulary_from(Group<Place> const& group, shardlib_vocabulary const* given,
                                       void const* result) {
  return together(group, "a split vocabulary", [&] {
    required(result, "the new handle");
    shardlib_vocabulary const own = understood(*required(given, "vocabulary"), "vocabulary");
    SplitVocabulary vocabulary{own.size, own.max_tokens};
    if (own.share != nullptr) vocabulary.share = Range{own.share[0], own.share[0] + own.share[1]};
    return vocabulary;
  });
}

inline RandomKey key_from(shardlib_random_key const* given) {
  shardlib_random_key const own = understood(*required(given, "key"), "key");
  RandomKey key{own.seed, own.name == nullptr ? "" : own.name};
  for (Index const fork : list_of(own.forks, own.fork_count, "key.forks")) key = key.fork(fork);
  return key;
}

struct FillUniform {
  ActivationKey key;
  float* values;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const { values[i] = key.uniform(i); }
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_redistributor_create(shardlib_group group, shardlib_redistributor* redistributor) {
  return with(group, [&](Group<Place> const& on) {
    create(*required(redistributor, "redistributor"), on);
  });
}

int shardlib_redistribute(shardlib_redistributor redistributor, DLTensor const* input,
                          DLTensor const* output, shardlib_redistribution const* move,
                          void* stream) {
  return with(redistributor, [&](Object<shardlib_redistributor>& own) {
    shardlib_redistribution const given = understood(*required(move, "move"), "move");
    Redistribution const checked{extents_of(given.ndim, given.shape),
                                 activation_layout(given.from, given.from_dim),
                                 activation_layout(given.to, given.to_dim), given.accumulate != 0};
    auto const run = [&]<class In, class Out>(auto on, std::span<In> in, std::span<Out> out) {
      if constexpr (std::is_same_v<In, Out> || (TrainingFloat<In> && TrainingFloat<Out>)) {
        own.calls(in, out, checked, on);
      } else {
        require_dtype("the output", dtype_of<Out>, dtype_of<In>);
      }
    };
    auto const movable = one_of<float, bf16, fp16, double, std::int32_t, std::int64_t>;
    own.visit(stream, run, movable(input, "input"), movable(output, "output"));
  });
}

int shardlib_split_lookup_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                 int64_t width, int64_t const* padding_id,
                                 shardlib_split_lookup* lookup) {
  return with(group, [&](Group<Place> const& on) {
    SplitVocabulary const checked = vocabulary_from(on, vocabulary, lookup);
    SplitLookupOptions options{width};
    if (padding_id != nullptr) options.padding_id = *padding_id;
    create(*lookup, on, checked, options);
  });
}

int shardlib_split_lookup_forward(shardlib_split_lookup lookup, DLTensor const* table,
                                  DLTensor const* ids, DLTensor const* output, void* stream) {
  return with(lookup, [&](Object<shardlib_split_lookup>& own) {
    own.visit(
        stream, [&](auto on, auto... arrays) { own.calls.forward(arrays..., on); },
        floats_of(table, "table"), ids_of(ids, "ids"), floats_of(output, "output"));
  });
}

int shardlib_split_lookup_backward(shardlib_split_lookup lookup, DLTensor const* ids,
                                   DLTensor const* output_gradient, DLTensor const* table_gradient,
                                   int accumulate, void* stream) {
  return with(lookup, [&](Object<shardlib_split_lookup>& own) {
    TableGradientOptions const options{accumulate != 0};
    own.visit(
        stream, [&](auto on, auto... arrays) { own.calls.backward(arrays..., options, on); },
        ids_of(ids, "ids"), floats_of(output_gradient, "output_gradient"),
        floats_of(table_gradient, "table_gradient"));
  });
}

int shardlib_cross_entropy_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                  int64_t pitch, int64_t const* ignored,
                                  shardlib_cross_entropy* loss) {
  return with(group, [&](Group<Place> const& on) {
    SplitVocabulary const checked = vocabulary_from(on, vocabulary, loss);
    CrossEntropyOptions options{pitch};
    if (ignored != nullptr) options.ignored = *ignored;
    create(*loss, on, checked, options);
  });
}

int shardlib_cross_entropy_forward(shardlib_cross_entropy loss, DLTensor const* logits,
                                   DLTensor const* targets, float* mean, DLTensor const* losses,
                                   void* stream) {
  return with(loss, [&](Object<shardlib_cross_entropy>& own) {
    CrossEntropyResults const results{mean, fp32_or_none(losses, "losses")};
    own.visit(
        stream, [&](auto on, auto... arrays) { own.calls.forward(arrays..., results, on); },
        floats_of(logits, "logits"), ids_of(targets, "targets"));
  });
}

int shardlib_cross_entropy_backward(shardlib_cross_entropy loss, DLTensor const* logits,
                                    DLTensor const* gradient, float const* scale,
                                    DLTensor const* loss_gradients, void* stream) {
  return with(loss, [&](Object<shardlib_cross_entropy>& own) {
    LogitGradientOptions const options{scale, fp32_or_none(loss_gradients, "loss_gradients")};
    own.visit(
        stream, [&](auto on, auto... arrays) { own.calls.backward(arrays..., options, on); },
        floats_of(logits, "logits"), floats_of(gradient, "gradient"));
  });
}

int shardlib_split_sampler_create(shardlib_group group, shardlib_vocabulary const* vocabulary,
                                  shardlib_split_sampler* sampler) {
  return with(group, [&](Group<Place> const& on) {
    SplitVocabulary const checked = vocabulary_from(on, vocabulary, sampler);
    create(*sampler, on, checked);
  });
}

int shardlib_split_sampler_draw(shardlib_split_sampler sampler, DLTensor const* logits,
                                int64_t pitch, DLTensor const* ids, float temperature,
                                shardlib_random_key const* key, void* stream) {
  return with(sampler, [&](Object<shardlib_split_sampler>& own) {
    DrawOptions const options{temperature, temperature == 0 ? RandomKey{} : key_from(key), pitch};
    own.visit(
        stream, [&](auto on, auto... arrays) { own.calls.draw(arrays..., options, on); },
        floats_of(logits, "logits"), ids_of(ids, "ids"));
  });
}

int shardlib_activation_uniform(shardlib_group group, shardlib_random_key const* key, int ndim,
                                int64_t const* shape, int dim, int64_t first, int64_t count,
                                DLTensor const* values, void* stream) {
  return with(group, [&](Group<Place> const& on) {
    Shape held = extents_of(ndim, shape);
    ActivationKey const own{key_from(key), held, dim, {first, first + count}};
    held[dim] = count;
    std::span<float> const out = fp32_or_none(required(values, "values"), "values");
    require_count("the tensor of values", std::ssize(out), held.numel(), "those of that run");
    shardlib::for_each(CallStream{on, stream}.get(), held.numel(), FillUniform{own, out.data()});
  });
}

int shardlib_redistributor_destroy(shardlib_redistributor redistributor) {
  return destroy(redistributor);
}
int shardlib_split_lookup_destroy(shardlib_split_lookup lookup) { return destroy(lookup); }
int shardlib_cross_entropy_destroy(shardlib_cross_entropy loss) { return destroy(loss); }
int shardlib_split_sampler_destroy(shardlib_split_sampler sampler) { return destroy(sampler); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
