/* Closes the library that the argument names while its worker spins, as a plugin's host might. */
#include <allot.h>
#include <dlfcn.h>
#include <stdio.h>

#define LOAD(name) auto name##_in_library = (typeof(&(name)))dlsym(library, #name)

static int count(int task, int tasks, void *ran)
{
    (void)task, (void)tasks;
    ++*(_Atomic int *)ran;
    return 0;
}

int main(int argc, char **argv)
{
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
    if (!library)
        return 1;
    LOAD(allot_join);
    LOAD(allot_pool_new);
    LOAD(allot_pool_activate);
    LOAD(allot_gang);
    allot_member *member;
    allot_pool *pool;
    if (allot_join_in_library(nullptr, &member) < 0 || allot_pool_new_in_library(member, &pool) < 0)
        return 1;
    allot_pool_activate_in_library(pool);
    if (dlclose(library) != 0)
        return 1;
    /* The gang needs the worker, so this cannot return before the worker has run on after dlclose(). */
    _Atomic int ran = 0;
    allot_gang_in_library(pool, nullptr, 2, count, &ran, nullptr);
    printf("%d tasks ran\n", ran);
    return 0;
}
