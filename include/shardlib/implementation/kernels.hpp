#pragma once

#include <shardlib/comm/native.hpp>
#include <shardlib/device/cuda.hpp>
#include <shardlib/device/segment_sort.hpp>
#include <shardlib/embedding/open/eviction.hpp>
#include <shardlib/embedding/open/row_mover.hpp>
#include <shardlib/embedding/routing.hpp>
#include <shardlib/embedding/sharded_tables.hpp>
#include <shardlib/fsdp/buffer_averager.hpp>
#include <shardlib/fsdp/staged_scatter.hpp>
#include <shardlib/fsdp/usage.hpp>
#include <shardlib/implementation/placed.hpp>
#include <shardlib/kernels/code_rows.hpp>
#include <shardlib/kernels/cross_entropy.hpp>
#include <shardlib/kernels/expert_rows.hpp>
#include <shardlib/kernels/token_draw.hpp>
#include <shardlib/kernels/token_lookup.hpp>
#include <shardlib/kernels/tree_sum.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/ema.hpp>
#include <shardlib/optim/muon.hpp>
#include <shardlib/optim/row_optimizer.hpp>
#include <shardlib/optim/sgd.hpp>
#include <shardlib/tensor/init.hpp>
#include <shardlib/tensor/ledger.hpp>

// Every kernel that the compiled library launches on a GPU. nvcc is several times slower than the
// host compiler, so it builds only these, in kernels.cu. If one is missing, cuda.cpp does not
// compile.

// `linkage` is `extern`, or nothing to compile the kernel here.
#define SHARDLIB_KERNEL(linkage, ...) \
  linkage template void CudaGrid::for_each(cudaStream_t, Index, __VA_ARGS__ const&);

#define SHARDLIB_CUB_CALL(linkage, Work)                             \
  linkage template std::size_t CudaGrid::scratch_bytes(Work const&); \
  linkage template Work::Result CudaGrid::run(cudaStream_t, Work const&, std::span<std::byte>);

#define SHARDLIB_FOLD_KERNEL(linkage, in, out) \
  SHARDLIB_KERNEL(linkage, FoldElements<TypeOf<DType::in>, TypeOf<DType::out>>)

#define SHARDLIB_SUM_KERNEL(linkage, in, out) \
  SHARDLIB_KERNEL(linkage, PackThread<FoldSum<DType::in, DType::out>>)

#define SHARDLIB_RULE_KERNELS(linkage, Rule)         \
  SHARDLIB_KERNEL(linkage, PlanUpdates<Rule>)        \
  SHARDLIB_KERNEL(linkage, TaskThread<Update<Rule>>) \
  SHARDLIB_KERNEL(linkage, FollowThread<Update<Rule>>)

// clang-format off
#define SHARDLIB_OPEN_ID_KERNELS(linkage) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<AdmitIds>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<DequeueHits>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<FindIds>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<FreeEvicted>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<KeyIds>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<ListDistinctIds>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<PickEvicted>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<InEachBlock<WriteRowsOfIds>>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<WriteFreshRows>) \
  SHARDLIB_KERNEL(linkage, CountBatches) \
  SHARDLIB_KERNEL(linkage, CountNeededRows) \
  SHARDLIB_KERNEL(linkage, NarrowWindows) \
  SHARDLIB_KERNEL(linkage, PackRows) \
  SHARDLIB_KERNEL(linkage, PlanEvictions) \
  SHARDLIB_KERNEL(linkage, RebuildMap) \
  SHARDLIB_KERNEL(linkage, SampleWindows) \
  SHARDLIB_KERNEL(linkage, WeighBatches)

#define SHARDLIB_KERNELS(linkage) \
  namespace shardlib::detail { \
  SHARDLIB_FOR_FLOAT_PAIRS(SHARDLIB_SUM_KERNEL, linkage) \
  SHARDLIB_FOR_REDUCED_PAIRS(SHARDLIB_FOLD_KERNEL, linkage) \
  SHARDLIB_RULE_KERNELS(linkage, rules::AdamW) \
  SHARDLIB_RULE_KERNELS(linkage, rules::Sgd) \
  SHARDLIB_OPEN_ID_KERNELS(linkage) \
  SHARDLIB_KERNEL(linkage, AdaptScale) \
  SHARDLIB_KERNEL(linkage, AddChoiceProducts) \
  SHARDLIB_KERNEL(linkage, AddChunkSum) \
  SHARDLIB_KERNEL(linkage, AddReading) \
  SHARDLIB_KERNEL(linkage, AdvanceSchedule<ConstantRate>) \
  SHARDLIB_KERNEL(linkage, AverageLosses) \
  SHARDLIB_KERNEL(linkage, ChooseCandidates) \
  SHARDLIB_KERNEL(linkage, ChooseSlots) \
  SHARDLIB_KERNEL(linkage, Conclude) \
  SHARDLIB_KERNEL(linkage, CountOverflow) \
  SHARDLIB_KERNEL(linkage, DecideClip<ClipOptions>) \
  SHARDLIB_KERNEL(linkage, DecideClip<FixedFactor>) \
  SHARDLIB_KERNEL(linkage, FileChoices) \
  SHARDLIB_KERNEL(linkage, FindMeanFactors) \
  SHARDLIB_KERNEL(linkage, FindPlaces) \
  SHARDLIB_KERNEL(linkage, FinishNorm) \
  SHARDLIB_KERNEL(linkage, FoldLedger) \
  SHARDLIB_KERNEL(linkage, FollowThread<Descend<rules::Muon>>) \
  SHARDLIB_KERNEL(linkage, InitElement<bf16, TableInit>) \
  SHARDLIB_KERNEL(linkage, InitElement<float, TableInit>) \
  SHARDLIB_KERNEL(linkage, InitElement<fp16, TableInit>) \
  SHARDLIB_KERNEL(linkage, JoinSummaries) \
  SHARDLIB_KERNEL(linkage, JudgeLateWeights) \
  SHARDLIB_KERNEL(linkage, JudgeRound) \
  SHARDLIB_KERNEL(linkage, KeyBySegment) \
  SHARDLIB_KERNEL(linkage, KeyChoices) \
  SHARDLIB_KERNEL(linkage, LandKeys) \
  SHARDLIB_KERNEL(linkage, LinkTokens) \
  SHARDLIB_KERNEL(linkage, MarkRows) \
  SHARDLIB_KERNEL(linkage, MarkRuns) \
  SHARDLIB_KERNEL(linkage, MarkSkipped) \
  SHARDLIB_KERNEL(linkage, NarrowFactor) \
  SHARDLIB_KERNEL(linkage, NumberRuns) \
  SHARDLIB_KERNEL(linkage, OfferBuffers) \
  SHARDLIB_KERNEL(linkage, OfferNorm) \
  SHARDLIB_KERNEL(linkage, PairUpKeys) \
  SHARDLIB_KERNEL(linkage, PackThread<AddWeighted>) \
  SHARDLIB_KERNEL(linkage, PackThread<Combine>) \
  SHARDLIB_KERNEL(linkage, PackThread<Convert>) \
  SHARDLIB_KERNEL(linkage, PackThread<DecodeSlices>) \
  SHARDLIB_KERNEL(linkage, PackThread<FoldDecoded>) \
  SHARDLIB_KERNEL(linkage, PackThread<Narrow>) \
  SHARDLIB_KERNEL(linkage, PackThread<TransformGradient<FixedFactor>>) \
  SHARDLIB_KERNEL(linkage, PackThread<TreeSum>) \
  SHARDLIB_KERNEL(linkage, PlanBlend) \
  SHARDLIB_KERNEL(linkage, PlanUpdates<rules::Muon>) \
  SHARDLIB_KERNEL(linkage, RowThread<AddTokenGradients>) \
  SHARDLIB_KERNEL(linkage, RowThread<EncodeBlocks>) \
  SHARDLIB_KERNEL(linkage, RowThread<FindFactors>) \
  SHARDLIB_KERNEL(linkage, RowThread<LookUpTokens>) \
  SHARDLIB_KERNEL(linkage, RowThread<Joined<MeasureRows>>) \
  SHARDLIB_KERNEL(linkage, RowThread<MultiplyChoices>) \
  SHARDLIB_KERNEL(linkage, RowThread<NominateInTiles>) \
  SHARDLIB_KERNEL(linkage, RowThread<SpreadTokens>) \
  SHARDLIB_KERNEL(linkage, RowThread<SumChoices>) \
  SHARDLIB_KERNEL(linkage, RowThread<SumTiles>) \
  SHARDLIB_KERNEL(linkage, RowThread<SwapRows>) \
  SHARDLIB_KERNEL(linkage, RowThread<WriteLogitGradients>) \
  SHARDLIB_KERNEL(linkage, RowThread<WriteRowSums>) \
  SHARDLIB_KERNEL(linkage, SummariseTokens) \
  SHARDLIB_KERNEL(linkage, TaskThread<Blend>) \
  SHARDLIB_KERNEL(linkage, TaskThread<Convert>) \
  SHARDLIB_KERNEL(linkage, TaskThread<Descend<rules::Muon>>) \
  SHARDLIB_KERNEL(linkage, TaskThread<Update<rules::Muon>>) \
  SHARDLIB_KERNEL(linkage, TaskThread<Scale>) \
  SHARDLIB_KERNEL(linkage, UndoBuffers) \
  SHARDLIB_KERNEL(linkage, VacateSlots) \
  SHARDLIB_KERNEL(linkage, KeepStart) \
  SHARDLIB_KERNEL(linkage, WriteFlags) \
  SHARDLIB_KERNEL(linkage, WriteLedgerEntry) \
  SHARDLIB_KERNEL(linkage, WriteMean) \
  SHARDLIB_KERNEL(linkage, WriteRate) \
  SHARDLIB_KERNEL(linkage, WriteUnmeasured) \
  SHARDLIB_KERNEL(linkage, ZeroPadding) \
  SHARDLIB_KERNEL(linkage, CheckOffsets) \
  SHARDLIB_KERNEL(linkage, CountTouched) \
  SHARDLIB_KERNEL(linkage, Joined<AddArrays>) \
  SHARDLIB_KERNEL(linkage, RowThread<Joined<CodeRows>>) \
  SHARDLIB_KERNEL(linkage, Joined<CopyIndices>) \
  SHARDLIB_KERNEL(linkage, Joined<CopyWeights>) \
  SHARDLIB_KERNEL(linkage, Joined<RaggedThread<LogUses>>) \
  SHARDLIB_KERNEL(linkage, OpenKeys) \
  SHARDLIB_KERNEL(linkage, RaggedThread<FileBags>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<FileIds>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<FileUses>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<KeyUses>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<NoteBags>) \
  SHARDLIB_KERNEL(linkage, RaggedThread<ReadIds>) \
  SHARDLIB_KERNEL(linkage, RowThread<Joined<WriteRowSums>>) \
  SHARDLIB_KERNEL(linkage, SizeRequests) \
  SHARDLIB_CUB_CALL(linkage, KeySort) \
  SHARDLIB_CUB_CALL(linkage, PairSort) \
  SHARDLIB_CUB_CALL(linkage, PrefixSum) \
  linkage template void CudaGrid::sum(cudaStream_t, Index, BlockThread<NormBlocks> const&, ExactSum*); \
  }
// clang-format on
