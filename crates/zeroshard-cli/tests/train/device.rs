//! `--device wgpu`. With that feature the tests need an adapter, and Mesa's software Vulkan will do.

use crate::support::Sandbox;

#[cfg(not(feature = "wgpu"))]
#[test]
fn a_build_without_wgpu_names_the_feature() {
    Sandbox::new().refuses("text.txt --device wgpu", "--features wgpu");
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use serde_json::json;

    use super::*;
    use crate::support::assert_close;
    use crate::tiny_model::TinyModel;

    const TOLERANCE: f64 = 1e-4;

    #[test]
    fn training_gives_the_cpus_losses_and_either_resumes_the_other() {
        let sandbox = Sandbox::new();
        let train =
            |flags: &str| sandbox.train(&format!("text.txt --seq-len 16 --batch 4 {flags}"));
        let want = train("--steps 12").results();
        for stage in [1, 3] {
            let run = train(&format!("--steps 12 --stage {stage} --device wgpu"));
            assert!(run.stdout.contains("Rank 0 computes on "), "{}", run.stdout);
            assert_close(&run.results(), &want, TOLERANCE);
        }
        for [first, then] in [["cpu", "wgpu"], ["wgpu", "cpu"]] {
            train(&format!("--steps 6 --device {first}"));
            let resumed = train(&format!("--steps 12 --resume --device {then}"));
            assert_close(&resumed.results(), &want, TOLERANCE);
        }
    }

    #[test]
    fn adapters_on_rows_and_generation_give_the_cpus_results() {
        let sandbox = Sandbox::new();
        TinyModel::plain().write(&sandbox, "model");
        let rows = [("each rank", " holds one shard"), ("and", " gathers the rest")];
        let rows = rows.map(|(prompt, end)| json!({"prompt": prompt, "completion": end}));
        sandbox.write("rows.json", json!(rows).to_string());
        let [cpu, wgpu] = ["cpu", "wgpu"].map(|device| {
            let flags = "--model model --lora 2 --steps 4 --lr 0.01 --eval text.txt";
            let run = sandbox.train(&format!("rows.json {flags} --device {device}"));
            let line = format!("generate out each --max-tokens 8 --device {device}");
            let generated = sandbox.command(&line).output().unwrap();
            assert!(generated.status.success(), "{generated:?}");
            (run.results(), generated.stdout)
        });
        assert_close(&wgpu.0, &cpu.0, TOLERANCE);
        assert_eq!(wgpu.1, cpu.1);
    }

    #[test]
    fn what_the_device_lacks_is_refused() {
        let sandbox = Sandbox::new();
        sandbox.write("bf16.json", r#"{"bf16": {"enabled": true}}"#);
        // Drivers print lines of their own, so the error is not the only one.
        let output = sandbox.command("train text.txt --device wgpu --config bf16.json").output();
        let (output, cause) = (output.unwrap(), "can't compute in BF16");
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
