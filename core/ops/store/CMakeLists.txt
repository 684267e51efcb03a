pushmesh_layer(store
  SOURCES
    access.cc catalog.cc loss_agreement.cc client.cc declaration.cc file.cc folder.cc snapshot_fence.cc handles.cc
    helper.cc index.cc initializer.cc rpc.cc listing.cc manifest.cc pages.cc progress.cc records.cc
    repeats.cc restoring.cc route.cc rows.cc rule.cc saving.cc server.cc sessions.cc shard.cc
    snapshots.cc table.cc tables.cc
  USES pushmesh_engine)

# Without errno, loops with a square root can be vectorized. A fused multiply-add rounds once where
# other processors round twice.
set_source_files_properties(initializer.cc progress.cc rule.cc PROPERTIES
  COMPILE_OPTIONS "-fno-fast-math;-fno-math-errno;-ffp-contract=off")
