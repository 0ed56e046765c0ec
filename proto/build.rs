//! Generates the Rust types and services from the `.proto` files, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost_types::field_descriptor_proto::Type;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=apogee");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_files(["apogee/v1/broker.proto", "apogee/v1/admin.proto"])?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    // On the wire an embedded message and a bytes field are the same. Reflection shows a `Batch`,
    // while Rust code gets its bytes, and so passes messages on without decoding them.
    let mut files = compiler.file_descriptor_set();
    let messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        if field.type_name() == ".apogee.v1.Batch" {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }

    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(files)?;
    Ok(())
}
