#pragma once

// What the compiled library instantiates for each placement. A class template belongs here if its
// members are defined in a .ipp file.

// clang-format off

// They expand to `each(first, in, out)` for the pairs of dtypes that a reduction allows.
#define SHARDLIB_FOR_FLOAT_PAIRS(each, first) \
  each(first, float32, float32) each(first, float32, bfloat16) each(first, float32, float16) \
  each(first, bfloat16, float32) each(first, bfloat16, bfloat16) each(first, bfloat16, float16) \
  each(first, float16, float32) each(first, float16, bfloat16) each(first, float16, float16)

#define SHARDLIB_FOR_REDUCED_PAIRS(each, first) \
  SHARDLIB_FOR_FLOAT_PAIRS(each, first) \
  each(first, float64, float64) each(first, boolean, boolean) \
  each(first, int8, int8) each(first, uint8, uint8) \
  each(first, int16, int16) each(first, uint16, uint16) \
  each(first, int32, int32) each(first, uint32, uint32) \
  each(first, int64, int64) each(first, uint64, uint64)

#define SHARDLIB_INSTANTIATE_FOLD(Place, in, out) \
  template void detail::fold<Place, DType::in, DType::out>( \
      detail::Contributions const&, void*, Index, ReduceOptions const&, StreamRef<Place>);

#define SHARDLIB_INSTANTIATE_REDUCTIONS(Place) \
  namespace shardlib { \
  SHARDLIB_FOR_REDUCED_PAIRS(SHARDLIB_INSTANTIATE_FOLD, Place) \
  template void detail::reduce_in_order( \
      detail::GroupState<Place>&, detail::ErasedReduction<Place> const&, StreamRef<Place>); \
  template void detail::reduce_natively( \
      detail::GroupState<Place>&, detail::ErasedReduction<Place> const&, StreamRef<Place>); \
  }

#define SHARDLIB_INSTANTIATE_COMM(Place) \
  namespace shardlib { \
  template class Mesh<Place>; \
  }

#define SHARDLIB_INSTANTIATE_TENSOR(Place) \
  namespace shardlib { \
  template class detail::FlatStorage<Place>; \
  }

#define SHARDLIB_INSTANTIATE_FSDP(Place) \
  namespace shardlib { \
  template class FlatParamHandleBase<Place>; \
  template class ShardedModelBase<Place>; \
  }

#define SHARDLIB_INSTANTIATE_PARALLEL(Place) \
  namespace shardlib { \
  template void detail::redistribute( \
      detail::RedistributorState<Place>&, detail::ErasedMove<Place> const&, StreamRef<Place>); \
  template void detail::sum_locally<Place>( \
      detail::GrainArguments const&, detail::Argument const&, StreamRef<Place>); \
  template class ExpertDispatcher<Place>; \
  template class SplitLookup<Place>; \
  template class SplitCrossEntropy<Place>; \
  template class SplitSampler<Place>; \
  template class Pipeline<Place>; \
  }

#define SHARDLIB_INSTANTIATE_OPTIM(Place) \
  namespace shardlib { \
  template class detail::OwnState<Place>; \
  template class LossScaler<Place>; \
  template class detail::NormReducer<Place>; \
  template class detail::GradientScaler<Place>; \
  template class Optimizer<Place>; \
  template struct detail::Stepper<Place>; \
  template class Gradients<Place>; \
  template class DenseOptimizer<Place>; \
  template detail::RuleKernels<Place>* detail::new_element_kernels<rules::AdamW, Place>( \
      rules::AdamW const&); \
  template detail::RuleKernels<Place>* detail::new_element_kernels<rules::Sgd, Place>( \
      rules::Sgd const&); \
  template detail::RuleKernels<Place>* detail::new_matrix_kernels<rules::Muon, Place>( \
      rules::Muon const&, void const*); \
  template class detail::RowOptimizer<Place>; \
  template class detail::WeightCopy<Place>; \
  template class Ema<Place>; \
  template class BestState<Place>; \
  }

#define SHARDLIB_INSTANTIATE_EMBEDDING(Place) \
  namespace shardlib { \
  template class detail::RowCache<Place>; \
  template class detail::BlockStore<Place>; \
  template class detail::Weighing<Place>; \
  template class ShardedTables<Place>; \
  template class Lookup<Place>; \
  template class DenseTables<Place>; \
  template EmbeddingPlan plan_tables(Group<Place> const&, Tables const&, PlannerOptions, std::filesystem::path const&); \
  template ShardedTables<Place> maybe_shard( \
      Group<Place> const&, Tables const&, MaybeShardOptions const&); \
  }

#define SHARDLIB_INSTANTIATE_TRAIN(Place) \
  namespace shardlib { \
  template class Trainer<Place>; \
  }

// clang-format on
