pushmesh_layer(store
  SOURCES
    access.cc backup.cc catalog.cc client.cc declaration.cc folder.cc handles.cc helper.cc keys.cc
    ledger.cc loss_agreement.cc manifest.cc partition.cc records.cc replicator.cc router.cc rows.cc
    rpc.cc rule.cc server.cc sessions.cc shard.cc snapshots.cc table.cc tables.cc
  USES pushmesh_engine)

# Without errno, loops with a square root can be vectorized. A fused multiply-add rounds once where
# other processors round twice.
set_source_files_properties(rule.cc PROPERTIES
  COMPILE_OPTIONS "-fno-fast-math;-fno-math-errno;-ffp-contract=off")
