// The planner of tables.

#include <shardlib/embedding/cost_model.ipp>
#include <shardlib/embedding/plan.ipp>
#include <shardlib/embedding/planner.ipp>
