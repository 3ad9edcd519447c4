pool_sources = files('countdown.c', 'crew.c', 'demand.c', 'forms.c', 'gang.c', 'group.c', 'host_queue.c',
  'lane.c', 'loop.c', 'placement.c', 'pool.c', 'queue.c', 'ring.c', 'trace.c', 'wait.c')
