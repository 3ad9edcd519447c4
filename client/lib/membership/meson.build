# The CLI joins on behalf of other programs, so it shares these.
join_sources = files('fallback.c', 'gather.c', 'join.c')
member_sources = join_sources + files('member.c', 'own_mask.c', 'reports.c')
