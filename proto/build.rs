//! Generates the Rust types and services from the `.proto` files, without `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost_types::{
    DescriptorProto,
    field_descriptor_proto::{Label, Type},
};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=apogee");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_files(["apogee/v1/broker.proto", "apogee/v1/admin.proto", "apogee/v1/users.proto"])?
        .open_files(["apogee/v1/cluster.proto", "apogee/v1/peer.proto"])?;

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

    let messages: Vec<_> = files.file.iter().flat_map(|file| &file.message_type).collect();
    let implementations = messages.iter().map(|message| {
        let name = message.name();
        let lists =
            if name.ends_with("Request") { lists(message, &[], &messages) } else { "".into() };
        format!("impl Lists for crate::v1::{name} {{ const LISTS: &[List] = &[{lists}]; }}\n")
    });
    fs::write(out.join("lists.rs"), implementations.collect::<String>())?;

    let builder = tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .skip_debug([".apogee.v1.Secret"]);
    builder.clone().build_server(false).bytes(".").btree_map(".").compile_fds(files.clone())?;

    // The broker serves these through `wire`, so its traits go without them.
    let services = files.file.iter_mut().flat_map(|file| &mut file.service);
    for broker in services.filter(|service| service.name() == "Broker") {
        broker.method.retain(|own| !["SendStream", "Subscribe", "Read"].contains(&own.name()));
    }
    // Comments are found by a method's place, which has moved.
    files.file.iter_mut().for_each(|file| file.source_code_info = None);
    let servers = builder.build_client(false);
    fs::create_dir_all(out.join("servers"))?;
    servers
        .extern_path(".apogee.v1", "crate::v1")
        .out_dir(out.join("servers"))
        .compile_fds(files)?;

    println!("cargo::rerun-if-changed=rocketmq");
    let files = protox::compile(["rocketmq/service.proto"], ["."])?;
    tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(files)?;
    Ok(())
}

/// The repeated fields within `message`, which lies at `path`, as Rust values of `codec::List`.
fn lists(message: &DescriptorProto, path: &[i32], all: &[&DescriptorProto]) -> String {
    let mut code = String::new();
    for field in &message.field {
        let (name, path) = (field.name(), [path, &[field.number()]].concat());
        if field.label() == Label::Repeated {
            let numbers = !matches!(field.r#type(), Type::Message | Type::String | Type::Bytes);
            code += &format!("List {{ name: {name:?}, path: &{path:?}, numbers: {numbers} }},");
        }
        let inner = field.type_name().strip_prefix(".apogee.v1.");
        if let Some(inner) = all.iter().find(|other| Some(other.name()) == inner) {
            code += &lists(inner, &path, all);
        }
    }
    code
}
