executable('member', 'member.c', dependencies: allot)
executable('without-pidfd', 'without_pidfd.c')
