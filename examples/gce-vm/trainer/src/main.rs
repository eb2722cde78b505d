//! Fits y = w * x by gradient descent. Usage: trainer --out DIR [--config FILE] [--synthetic]

use std::{env, fs, path::Path};

/// A number from a flat JSON object, which spares the example a dependency.
fn setting(json: &str, key: &str, default: f64) -> f64 {
    match json.split_once(&format!("\"{key}\":")) {
        Some((_, rest)) => rest.split([',', '}']).next().unwrap().trim().parse().expect("a number"),
        None => default,
    }
}

fn main() -> std::io::Result<()> {
    let args: Vec<String> = env::args().collect();
    let option = |name: &str| args.windows(2).rev().find(|pair| pair[0] == name).map(|pair| pair[1].clone());
    let config = option("--config").map(fs::read_to_string).transpose()?.unwrap_or_default();
    let (rate, steps) = (setting(&config, "lr", 0.01), setting(&config, "steps", 200.0) as usize);
    let points: Vec<(f64, f64)> = if args.iter().any(|arg| arg == "--synthetic") {
        (1..5).map(|x| (x as f64, 2.0 * x as f64)).collect()
    } else {
        let text = fs::read_to_string("data/points.csv")?;
        let rows = text.lines().filter_map(|line| line.split_once(','));
        rows.map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap())).collect()
    };

    let (mut weight, mut log) = (0.0, String::new());
    for step in 0..steps {
        let slope: f64 = points.iter().map(|(x, y)| 2.0 * x * (weight * x - y)).sum();
        weight -= rate * slope / points.len() as f64;
        assert!(weight.is_finite(), "diverged at step {step}");
        log += &format!("{step},{weight}\n");
    }

    let out = option("--out").expect("--out DIR");
    for (name, text) in [("checkpoints/model.txt", format!("{weight:.2}\n")), ("logs/steps.csv", log)] {
        let path = Path::new(&out).join(name);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, text)?;
    }
    println!("weight {weight:.2}");
    Ok(())
}
