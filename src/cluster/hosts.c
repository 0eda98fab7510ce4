#include "cluster/hosts.h"

#include "base/folders.h"
#include "base/lines.h"
#include "base/parse.h"

#include <errno.h>
#include <string.h>

// A line may be a whole list, as --rpc takes it.
static status add_line(struct hosts *hosts, char *line, struct error *error) {
    for (const char *item = list_next(&line); item; item = list_next(&line)) {
        if (hosts->count == MAX_HOSTS)
            return FAIL(error, STATUS_INVALID, "at most %d addresses fit", MAX_HOSTS);
        TRY(address_parse(item, &hosts->addresses[hosts->count++], error));
    }
    return STATUS_OK;
}

status hosts_read(struct hosts *hosts, struct error *error) {
    hosts->count = 0;
    TRY(folder_path(FOLDER_CONFIG, "hosts", hosts->path, error));
    FILE *stream = fopen(hosts->path, "re");
    if (!stream) {
        return errno == ENOENT
                   ? STATUS_OK
                   : FAIL(error, STATUS_SYSTEM, "cannot read %s: %s", hosts->path, strerror(errno));
    }
    struct lines lines;
    status result = lines_read(&lines, stream, hosts->path, error);
    fclose(stream);
    TRY(result);
    for (char *line = lines_next(&lines); line; line = lines_next(&lines)) {
        if (add_line(hosts, line, error) == STATUS_OK) continue;
        return FAIL(error, STATUS_INVALID, "%s, line %zu: %s", hosts->path, lines.number, error->text);
    }
    return STATUS_OK;
}
