#include "cluster/fit_params.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/plugin_extras.h"
#include "cluster/launch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROGRAM "llama-fit-params"
#define LINE_BYTES (PATH_MAX + 256)

// The program answers a refusal by aborting, for which ggml would start a debugger.
static status spawn_quietly(struct question *question, const struct members *members,
                            const struct words *command, int output) {
    setenv(SOFT_ABORT_VARIABLE, "1", 1);
    bool was_quiet = getenv("GGML_NO_BACKTRACE") != NULL;
    setenv("GGML_NO_BACKTRACE", "1", 0);
    status result = launch_spawn(members, (const char *const *)command->items, output, fileno(question->log),
                                 &question->process, &question->error);
    if (!was_quiet) unsetenv("GGML_NO_BACKTRACE");
    unsetenv(SOFT_ABORT_VARIABLE);
    return result;
}

static void start(struct question *question, const struct members *members, const struct words *arguments,
                  bool shows_progress) {
    *question = (struct question){.output = tmpfile(), .log = tmpfile()};
    if (!question->output || !question->log) {
        question->outcome =
            FAIL(&question->error, STATUS_SYSTEM, "cannot make a temporary file: %s", strerror(errno));
        return;
    }
    struct words command = {0};
    words_add_all(&command, (const char *[]){PROGRAM, "--fit-print", "on", "--log-prefix", NULL});
    words_add_all(&command, (const char *const *)arguments->items);
    question->outcome =
        spawn_quietly(question, members, &command, shows_progress ? STDERR_FILENO : fileno(question->output));
    words_free(&command);
}

void question_start(struct question *question, const struct members *members, const struct words *arguments) {
    start(question, members, arguments, false);
}

// The first complaint of Caravan's plugin or of llama.cpp, whose log lines start with a time and a level.
static status explain_failure(FILE *log, struct error *error) {
    char line[LINE_BYTES];
    status result = FAIL(error, STATUS_SYSTEM, PROGRAM " failed without a reason");
    while (fgets(line, sizeof line, log)) {
        char *text = text_trim(line);
        char *level = text + strspn(text, "0123456789.");
        if (strncmp(text, "caravan: ", strlen("caravan: ")) == 0 && !log_debug_enabled()) {
            result = FAIL(error, STATUS_CLOSED, "%s", text + strlen("caravan: "));
        } else if (strncmp(level, " E ", 3) == 0 || strncmp(text, "error", 5) == 0) {
            if (result == STATUS_CLOSED) break;
            char *reason = strstr(text, ": ");
            return FAIL(error, STATUS_UNSUPPORTED, "%s", reason ? reason + 2 : text);
        } else if (result == STATUS_SYSTEM && strstr(text, "what():")) {
            // This goes straight to stderr, and can overtake the logged line that has the cause.
            result = FAIL(error, STATUS_UNSUPPORTED, "%s", text_trim(strchr(text, ':') + 1));
        }
    }
    return result;
}

static status await_end(struct question *question, struct error *error) {
    if (question->outcome != STATUS_OK) return FAIL(error, question->outcome, "%s", question->error.text);
    int wait_status = 0;
    while (waitpid(question->process, &wait_status, 0) < 0 && errno == EINTR) continue;
    if (fseek(question->output, 0, SEEK_SET) || fseek(question->log, 0, SEEK_SET)) {
        return FAIL(error, STATUS_SYSTEM, "cannot read a temporary file: %s", strerror(errno));
    }
    return wait_status ? explain_failure(question->log, error) : STATUS_OK;
}

static void close_files(struct question *question) {
    if (question->output) fclose(question->output);
    if (question->log) fclose(question->log);
}

// A row is a name and three counts of MiB, rounded down.
static bool read_row(char *line, struct device_sizes *row) {
    char *at = strchr(line, ' ');
    double *columns[] = {&row->weight_bytes, &row->cache_bytes, &row->compute_bytes};
    for (size_t i = 0; at && i < COUNT_OF(columns); i++) {
        char *number = at;
        *columns[i] = ((double)strtoull(number, &at, 10) + 1) * MIB;
        if (at == number) return false;
    }
    return at != NULL;
}

static status read_sizes(FILE *output, struct sizes *sizes, struct error *error) {
    char line[LINE_BYTES];
    struct device_sizes row;
    *sizes = (struct sizes){0};
    while (fgets(line, sizeof line, output)) {
        if (!read_row(line, &row)) continue;
        if (strncmp(line, "Host ", 5) == 0) {
            sizes->host = row;
            return STATUS_OK;
        }
        if (sizes->device_count < MAX_DEVICES) sizes->devices[sizes->device_count++] = row;
    }
    return FAIL(error, STATUS_SYSTEM, PROGRAM " printed no sizes");
}

status question_finish(struct question *question, struct sizes *sizes, struct error *error) {
    status result = await_end(question, error);
    if (result == STATUS_OK) result = read_sizes(question->output, sizes, error);
    close_files(question);
    return result;
}

// llama.cpp has no program that only downloads, but its loader says which file it has read.
static status read_loaded_path(FILE *log, char path[PATH_MAX], struct error *error) {
    static const char before[] = " tensors from ";
    char line[LINE_BYTES];
    while (fgets(line, sizeof line, log)) {
        const char *start = strstr(line, "loaded meta data with") ? strstr(line, before) : NULL;
        const char *end = start ? strstr(start, " (version ") : NULL;
        if (!end) continue;
        start += strlen(before);
        snprintf(path, PATH_MAX, "%.*s", (int)(end - start), start);
        return STATUS_OK;
    }
    return FAIL(error, STATUS_SYSTEM, PROGRAM " did not say where it is");
}

static status download(const char *name, const char *const *hub_options, char path[PATH_MAX],
                       struct error *error) {
    log_line("there is no file %s, so llama.cpp fetches it from Hugging Face or its cache", name);
    struct words arguments = {0};
    words_add_all(&arguments, (const char *[]){"-hf", name, "-dev", "none", "-c", "256", "--verbose", NULL});
    words_add_all(&arguments, hub_options);
    struct question question;
    bool has_terminal = isatty(STDERR_FILENO);
    start(&question, &(struct members){0}, &arguments, has_terminal);
    words_free(&arguments);
    status result = await_end(&question, error);
    // The row of sizes follows the progress bar.
    if (result == STATUS_OK && has_terminal) fputs("\033[A\033[K", stderr);
    if (result == STATUS_OK) result = read_loaded_path(question.log, path, error);
    close_files(&question);
    return result == STATUS_OK ? result : FAIL(error, result, "cannot fetch %s: %s", name, error->text);
}

static bool is_hub_name(const char *model) {
    const char *slash = strchr(model, '/');
    const char *extension = strrchr(model, '.');
    bool names_a_file = extension && strcasecmp(extension, ".gguf") == 0;
    return slash && slash != model && slash == strrchr(model, '/') && slash[1] && !strchr(".~", *model) &&
           !names_a_file;
}

status model_locate(const char *model, const char *const *hub_options, char path[PATH_MAX], bool *is_from_hub,
                    struct error *error) {
    *is_from_hub = access(model, F_OK) != 0 && is_hub_name(model);
    if (*is_from_hub) return download(model, hub_options, path, error);
    if (strlen(model) >= PATH_MAX) return FAIL(error, STATUS_INVALID, "the model's path is too long");
    snprintf(path, PATH_MAX, "%s", model);
    return STATUS_OK;
}
