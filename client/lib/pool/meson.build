# From the bottom up. A file uses only those on earlier lines.
pool_sources = files(
  'team.c', 'ring.c', 'trace.c',
  'placement.c',
  'wait.c',
  'wake.c',
  'demand.c',
  'host_queue.c', 'lane.c',
  'loop.c', 'gang.c', 'group.c', 'queue.c',
  'worker.c', 'forms.c',
  'pool.c')
