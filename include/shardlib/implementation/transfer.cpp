// The part of tensor/ that moves values between layouts.

#include <shardlib/tensor/cast.ipp>
#include <shardlib/tensor/copier.ipp>
#include <shardlib/tensor/holdings.ipp>
#include <shardlib/tensor/layout.ipp>
#include <shardlib/tensor/mover.ipp>
#include <shardlib/tensor/piece.ipp>
#include <shardlib/tensor/reshard.ipp>
#include <shardlib/tensor/transfer.ipp>
#include <shardlib/tensor/transfer_plan.ipp>
