/** @file
 * Meshes, and models whose tensors are placed on them. A part of c.h.
 */
#ifndef SHARDLIB_INTEROP_C_API_MESHES_H
#define SHARDLIB_INTEROP_C_API_MESHES_H

#include <shardlib/interop/c_api/fsdp.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/** A group's ranks as a row-major grid with named axes. */
typedef struct shardlib_mesh {
  uint64_t id; /**< Opaque. */
} shardlib_mesh;

/** One dimension of a mesh. */
typedef struct shardlib_mesh_axis {
  char const* name; /**< Unique within the mesh. */
  int size;         /**< In ranks. */
} shardlib_mesh_axis;

/** Collective. The axes come outermost first, and their sizes multiply to that of the group. */
int shardlib_mesh_create(shardlib_group group, shardlib_mesh_axis const* axes, size_t count,
                         shardlib_mesh* mesh);

/** A new handle on the ranks that differ from this one on that axis alone. It is not collective. */
int shardlib_mesh_along(shardlib_mesh mesh, char const* axis, shardlib_group* group);

/** This rank's place along an axis. */
int shardlib_mesh_coordinate(shardlib_mesh mesh, char const* axis, int* place);

/** The run of `total` things that one of `places` gets: `count` of them, from `first`. The runs
 * follow each other, and the first `total % places` of them are one longer than the rest. */
int shardlib_even_share(int64_t total, int place, int places, int64_t* first, int64_t* count);

/** The layouts of shardlib::AxisLayout. */
enum shardlib_layout_kind {
  /** Each place holds an even share of one dimension. */
  SHARDLIB_LAYOUT_SPLIT = 0,
  /** Every place holds the tensor, and finds its whole gradient. */
  SHARDLIB_LAYOUT_REPLICATED = 1,
  /** Every place holds the tensor, and finds an addend of its gradient. The library sums them. */
  SHARDLIB_LAYOUT_PARTIAL_GRADIENT = 2
};

/** One of the tensors that were joined into a fused one. See shardlib::Segment. */
typedef struct shardlib_segment {
  int64_t size;  /**< Along the joined dimension. The sizes add up to the tensor's extent. */
  int64_t block; /**< No rank cuts a run of this many, such as a head's rows. The default is 1. */
  /** Its groups are never cut. Ranks that share one each hold all of it, and find an addend of its
   * gradient. */
  int64_t repeated;
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_segment;

/** How a tensor lies along one axis. The fields after `kind` are those of shardlib::Split, and are
 * zero for the other kinds. */
typedef struct shardlib_layout {
  char const* axis;                 /**< Its name in the mesh. */
  int kind;                         /**< A shardlib_layout_kind. */
  int dim;                          /**< The dimension that is split, from 0. */
  shardlib_segment const* segments; /**< For a fused tensor. Each is shared out by itself. */
  size_t segment_count;             /**< With none, the dimension is one segment. */
  /** Every segment is this many equal groups, as of key-value heads, and ranks get whole ones. More
   * ranks than groups must be a multiple of them. The default is 1. */
  int64_t groups;
  uint64_t reserved[4]; /**< Zero. Later versions put new fields here. */
} shardlib_layout;

/** Says how a tensor lies along one axis of a mesh. Call it once for each axis that concerns it. */
int shardlib_model_place(shardlib_model model, size_t id, shardlib_layout const* layout);

/** Collective. shardlib_fsdp_create on a mesh. Each rank's engine sees its local tensors, and those
 * are sharded over the options' `data_axes`. Make states and scalers on the mesh's whole group. */
int shardlib_fsdp_create_on_mesh(shardlib_mesh mesh, shardlib_model model,
                                 shardlib_fsdp_options const* options, shardlib_fsdp* fsdp);

/** A new handle on the ranks along the data axes. This rank's number there picks its data. Without
 * a mesh they are all of the model's ranks. It is not collective. */
int shardlib_fsdp_data_group(shardlib_fsdp fsdp, shardlib_group* group);

/** A rank's share of one segment of a tensor: a box, which may be empty. */
typedef struct shardlib_local_part {
  int64_t const* offsets; /**< Where it starts in the whole tensor, in each dimension. */
  int64_t const* sizes;   /**< Its extents. */
  int has_copies;         /**< Whether other places of the mesh hold it too. */
  int primary;            /**< Whether this is the first of those places. */
  uint64_t reserved[4];   /**< Zero. Later versions put new fields here. */
} shardlib_local_part;

/** Some boxes of a tensor, joined into one dense array. See shardlib::LocalTensor. */
typedef struct shardlib_local_tensor {
  int64_t const* shape;             /**< The extents of the dense array. */
  int ndim;                         /**< The length of `shape`, and of the arrays of each part. */
  int joined_dim;                   /**< The dimension along which the parts follow each other. */
  shardlib_local_part const* parts; /**< One for each segment, in order. */
  size_t part_count;                /**< The length of `parts`. It is at least 1. */
  uint64_t reserved[4];             /**< Zero. Later versions put new fields here. */
} shardlib_local_tensor;

/** What this rank's engine sees of a tensor. The arrays last as long as the model. */
int shardlib_fsdp_local(shardlib_fsdp fsdp, size_t id, shardlib_local_tensor* local);

/** Ends a handle. The groups and models that were made from it go on. */
int shardlib_mesh_destroy(shardlib_mesh mesh);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
