// The planner of tables, and saved plans.

#include <shardlib/embedding/cost_model.ipp>
#include <shardlib/embedding/partitioner.ipp>
#include <shardlib/embedding/plan.ipp>
#include <shardlib/embedding/plan_file.ipp>
#include <shardlib/embedding/planner.ipp>
