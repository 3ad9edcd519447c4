executable('latency', 'latency.c', member_sources, pool_sources, dependencies: [common, threads])
executable('spin', 'spin.c')
