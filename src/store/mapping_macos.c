#include "store/mapping.h"

#include <fcntl.h>
#include <libproc.h>
#include <mach/vm_prot.h>
#include <stdio.h>
#include <unistd.h>

// A mapping that can never be made writable has no private pages.
bool mapping_find(const void *bytes, size_t size, struct mapping *mapping) {
    struct proc_regionwithpathinfo found;
    uint64_t address = (uintptr_t)bytes;
    if (proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, address, &found, sizeof found) != sizeof found)
        return false;
    const struct proc_regioninfo *region = &found.prp_prinfo;
    if (address < region->pri_address || size > region->pri_address + region->pri_size - address ||
        region->pri_max_protection & VM_PROT_WRITE) {
        return false;
    }
    mapping->offset = region->pri_offset + (address - region->pri_address);
    mapping->inode = found.prp_vip.vip_vi.vi_stat.vst_ino;
    snprintf(mapping->path, sizeof mapping->path, "%s", found.prp_vip.vip_path);
    return *mapping->path == '/';
}

// macOS has no leases, so no writer is ever known of.
bool file_has_writer(int file) {
    (void)file;
    return false;
}

void file_read_ahead(int file, size_t size) {
    fcntl(file, F_RDADVISE, &(struct radvisory){.ra_count = (int)size});
}
