//! A shared library that is already there.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Result, link_into, out_dir, setting};

const LIBRARY: &str = "libpushmesh.so";
/// In the names of the tarball's dependencies, which the library looks for beside itself.
const BUNDLED: &str = "-pushmesh-";

/// Returns the library's folder.
pub fn find() -> Result<Option<PathBuf>> {
    let Some(folder) = setting("PUSHMESH_LIB_DIR").map(PathBuf::from) else {
        return Ok(ask_pkg_config());
    };
    // Cargo runs this script in the crate's folder, so a relative path would not mean what was meant.
    if folder.is_absolute() && folder.join(LIBRARY).exists() {
        return Ok(Some(folder));
    }
    Err(format!("PUSHMESH_LIB_DIR is {folder:?}; it must be an absolute path that has {LIBRARY}"))
}

fn ask_pkg_config() -> Option<PathBuf> {
    let major: u32 = env!("CARGO_PKG_VERSION_MAJOR").parse().ok()?;
    pkg_config::Config::new()
        .range_version(env!("CARGO_PKG_VERSION")..&(major + 1).to_string())
        .cargo_metadata(false)
        .env_metadata(true)
        .probe("pushmesh")
        .ok()?;
    let folder = PathBuf::from(pkg_config::get_variable("pushmesh", "libdir").ok()?);
    folder.join(LIBRARY).exists().then_some(folder)
}

/// Links through a folder under `target`, since `cargo run` and `cargo test` put those, and only
/// those, on the loader's path. It also keeps the library's neighbours away from the linker.
pub fn link(folder: &Path) -> Result<()> {
    let links = out_dir("lib")?;
    let entries = fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    for entry in entries.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(LIBRARY) || name.contains(BUNDLED) {
            link_into(&links, &entry.path())?;
        }
    }
    println!("cargo::rustc-link-search=native={}", links.display());
    println!("cargo::rustc-link-lib=dylib=pushmesh");
    println!("cargo::metadata=lib_dir={}", folder.display());
    Ok(())
}
