/* A SPANK plug-in that stands in for Pyxis. It takes the options, and pyxis_task.py does the rest. */
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

SPANK_PLUGIN(pyxis, 1)

#define TASK "/usr/local/libexec/pyxis-task"
#define MOST_OPTIONS 64

static int take(int index, const char *value, int is_remote);

static struct spank_option options[] = {
    {"container-image", "[USER@][REGISTRY#]IMAGE[:TAG]|PATH", "[pyxis] the image", 1, 0, take},
    {"container-mounts", "SRC:DST[:FLAGS][,SRC:DST...]", "[pyxis] bind mounts", 1, 1, take},
    {"container-workdir", "PATH", "[pyxis] the working folder inside", 1, 2, take},
    {"container-env", "NAME[,NAME...]", "[pyxis] variables that win over the image's", 1, 3, take},
    {"container-name", "NAME", "[pyxis] taken, and ignored by this stand-in", 1, 4, take},
    {"container-mount-home", NULL, "[pyxis] mount the home folder", 0, 5, take},
    {"no-container-mount-home", NULL, "[pyxis] don't mount the home folder", 0, 6, take},
    {"container-remap-root", NULL, "[pyxis] be root inside", 0, 7, take},
    {"no-container-remap-root", NULL, "[pyxis] don't be root inside", 0, 8, take},
    {"container-writable", NULL, "[pyxis] make the image writable", 0, 9, take},
    {"container-readonly", NULL, "[pyxis] make the image read-only", 0, 10, take},
    {"no-container-entrypoint", NULL, "[pyxis] don't run the entrypoint", 0, 11, take},
    SPANK_OPTIONS_TABLE_END};

static char *taken[MOST_OPTIONS];
static int taken_count, has_image;

static int take(int index, const char *value, int is_remote) {
    const struct spank_option *option = &options[index];
    if (taken_count == MOST_OPTIONS) return -1;
    has_image |= index == 0;
    return asprintf(&taken[taken_count++], "--%s%s%s", option->name, option->has_arg ? "=" : "",
                    option->has_arg ? value : "") < 0 ? -1 : 0;
}

int slurm_spank_init(spank_t spank, int argc, char **argv) {
    for (struct spank_option *option = options; option->name; option++)
        if (spank_context() != S_CTX_SLURMD) spank_option_register(spank, option);
    return 0;
}

/* Slurm calls this as the user, in the task's own process, just before the command. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv) {
    char **command, **environment;
    int length, count = 0;
    if (!has_image) return 0;
    spank_get_item(spank, S_JOB_ARGV, &length, &command);
    spank_get_item(spank, S_JOB_ENV, &environment);
    char **words = calloc(taken_count + length + 3, sizeof *words);
    words[count++] = TASK;
    for (int i = 0; i < taken_count; i++) words[count++] = taken[i];
    words[count++] = "--";
    for (int i = 0; i < length; i++) words[count++] = command[i];
    execve(TASK, words, environment);
    slurm_error("pyxis: can't run " TASK ": %m");
    return -1;
}
