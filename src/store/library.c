#include "store/library.h"

#include "base/descriptor.h"
#include "store/digest.h"

#include <fts.h>
#include <gguf.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>

#define MAX_BOOKS 256

struct book {
    int file;
    struct gguf_context *index; // for looking tensors up by name
};

struct library {
    struct book books[MAX_BOOKS];
    size_t count;
    atomic_size_t favourite; // the last to match
};

static void add_book(struct library *library, const char *path, bool indexed) {
    struct file_identity identity;
    struct book book = {model_file_open(path, &identity), NULL};
    if (book.file >= 0 && indexed) {
        book.index = gguf_init_from_file(path, (struct gguf_init_params){.no_alloc = true});
        if (!book.index) descriptor_close(&book.file);
    }
    if (book.file >= 0) library->books[library->count++] = book;
}

// Links are followed: model hubs' caches are made of them.
static FTS *walk_open(const char *folder) {
    return fts_open((char *[]){(char *)folder, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
}

void library_survey(const char *folder, void (*visit)(const char *path, bool is_folder, void *context),
                    void *context) {
    FTS *walk = walk_open(folder);
    if (!walk) return;
    for (const FTSENT *found = fts_read(walk); found; found = fts_read(walk)) {
        struct file_identity identity;
        int file = found->fts_info == FTS_F ? model_file_open(found->fts_path, &identity) : -1;
        if (file >= 0 || found->fts_info == FTS_D) visit(found->fts_path, file < 0, context);
        descriptor_close(&file);
    }
    fts_close(walk);
}

struct library *library_open(const char *folder, uint64_t file_size) {
    FTS *walk = walk_open(folder);
    if (!walk) return NULL;
    struct library *library = alloc_zeroed(1, sizeof *library);
    for (const FTSENT *found = fts_read(walk); found && library->count < MAX_BOOKS; found = fts_read(walk)) {
        if (found->fts_info != FTS_F || (file_size && (uint64_t)found->fts_statp->st_size != file_size))
            continue;
        add_book(library, found->fts_path, !file_size);
    }
    fts_close(walk);
    if (library->count) return library;
    free(library);
    return NULL;
}

static bool book_read(const struct book *book, const struct piece *piece, uint8_t *bytes) {
    struct extent extent = piece->source;
    if (book->index) {
        int64_t tensor = gguf_find_tensor(book->index, piece->tensor);
        if (tensor < 0 || extent.offset + extent_span(extent) > gguf_get_tensor_size(book->index, tensor))
            return false;
        extent.offset += gguf_get_data_offset(book->index) + gguf_get_tensor_offset(book->index, tensor);
    }
    return model_file_read(book->file, extent, bytes) &&
           digest_matches(&piece->digest, bytes, extent_bytes(extent));
}

bool library_read(struct library *library, const struct piece *piece, uint8_t *bytes) {
    size_t first = library->favourite;
    for (size_t step = 0; step < library->count; step++) {
        size_t index = (first + step) % library->count;
        if (!book_read(&library->books[index], piece, bytes)) continue;
        library->favourite = index;
        return true;
    }
    return false;
}

void library_close(struct library *library) {
    for (size_t i = 0; library && i < library->count; i++) {
        descriptor_close(&library->books[i].file);
        gguf_free(library->books[i].index);
    }
    free(library);
}
