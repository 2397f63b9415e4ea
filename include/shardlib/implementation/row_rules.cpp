// The stock row rules, on CPUs.

#include <shardlib/optim/sparse_optimizer.hpp>

namespace shardlib {

template class SparseOptimizer<rows::RowwiseAdagrad, Cpu>;
template class SparseOptimizer<rows::Adagrad, Cpu>;
template class SparseOptimizer<rows::Sgd, Cpu>;
template class SparseOptimizer<rows::Adam, Cpu>;

}  // namespace shardlib
