//! Links the unwinder, which panics need, into every program. Otherwise each hook, and each
//! process that loads the plugin, would have to load libgcc_s too.

use std::ffi::{c_int, c_void};

#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

/// The start of glibc's `struct dl_find_object`, up to the one field that the unwinder reads.
#[repr(C)]
struct FoundObject {
    flags: u64,
    map_start: usize,
    map_end: usize,
    link_map: usize,
    frame_table: usize,
}

struct Search {
    address: usize,
    frame_table: Option<usize>,
}

// So that other libraries in the process keep glibc's.
std::arch::global_asm!(".hidden _dl_find_object");

/// The unwinder asks this where the code at `address` has its frame table.
/// glibc has the function from 2.35, and the packages run on 2.34.
#[unsafe(no_mangle)]
unsafe extern "C" fn _dl_find_object(address: *mut c_void, found: *mut FoundObject) -> c_int {
    let mut search = Search {
        address: address.addr(),
        frame_table: None,
    };
    // SAFETY: `search` outlives the call, and is what `visit` expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    let Some(frame_table) = search.frame_table else {
        return -1;
    };
    // SAFETY: the caller gives room for a whole `struct dl_find_object`.
    unsafe {
        found.write(FoundObject {
            flags: 0,
            map_start: 0,
            map_end: 0,
            link_map: 0,
            frame_table,
        })
    };
    0
}

/// Looks at one loaded object, and ends the search if the address lies in it.
unsafe extern "C" fn visit(
    object: *mut libc::dl_phdr_info,
    _: usize,
    search: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes a live object with `dlpi_phnum` headers, and passes `search` through.
    let (base, segments, search) = unsafe {
        let object = &*object;
        (
            object.dlpi_addr as usize,
            std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()),
            &mut *search.cast::<Search>(),
        )
    };
    let of_kind = |kind| {
        let chosen = segments.iter().filter(move |it| it.p_type == kind);
        chosen.map(|it| (base.wrapping_add(it.p_vaddr as usize), it.p_memsz as usize))
    };
    if !of_kind(libc::PT_LOAD).any(|(start, size)| search.address.wrapping_sub(start) < size) {
        return 0;
    }
    search.frame_table = of_kind(libc::PT_GNU_EH_FRAME)
        .next()
        .map(|(start, _)| start);
    1
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    #[test]
    fn a_panic_unwinds_without_libgcc_s() {
        let kept = Arc::new(());
        let dropped = Arc::clone(&kept);
        let caught = std::panic::catch_unwind(move || {
            let _dropped = dropped;
            std::panic::resume_unwind(Box::new(()))
        });
        assert!(caught.is_err());
        assert_eq!(Arc::strong_count(&kept), 1);
        let loaded = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!loaded.contains("libgcc_s"), "{loaded}");
    }
}
