executable('latency', 'latency.c', member_sources, pool_hot_sources, pool_cold_sources, dependencies: [common, threads])
executable('spin', 'spin.c')
