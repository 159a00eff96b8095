BEGIN TRANSACTION;
CREATE TABLE candidates (
            id INTEGER PRIMARY KEY,
            run_id TEXT NOT NULL REFERENCES runs (id),
            key TEXT NOT NULL,
            sha256 TEXT NOT NULL,
            schedule TEXT NOT NULL,
            mutation TEXT NOT NULL,
            parent TEXT,
            verdict TEXT NOT NULL,
            failure TEXT NOT NULL,
            measurement TEXT NOT NULL,
            latency_ms REAL,
            tile_volume INTEGER,
            cell TEXT NOT NULL,
            device TEXT NOT NULL,
            versions TEXT NOT NULL,
            seconds REAL NOT NULL,
            created REAL NOT NULL,
            UNIQUE (run_id, key)
        );
INSERT INTO "candidates" VALUES(1,'20261225-111844-130703','9b35a2f945892588','494c59ef7f03f8924bb2a133423b903751d9d8349351b67ed448c38481400939','null','translation by replay:replies.json',NULL,'failed','{"$":"Failure","step":"numerics","kind":"mismatch","message":"in the simulator, output differs in 2,910 of 3,015 elements. At [18, 42] it is -0.015625, but should be -0.021815538 within 4.8e-05 (case example: float32[67,75], float32[75,45])","file":"@ROOT@/home/runs/20261225-111844-130703/modules/494c59ef7f03f892/matmul_pallas.py","line":null,"evidence":{"run":"simulator","error":"0.0237","tolerance":"4.78e-05","failing cases":"example, seed, larger, smaller, aligned, long, tall, large, tiny, negative, nan, infinity","case":"example","seed":"1","sizes":"float32[67,75], float32[75,45]"}}','null',NULL,NULL,'','','{}',0.0,1.79819752929088521003e+09);
INSERT INTO "candidates" VALUES(2,'20261225-111844-130703','7abf3c9ff37fde82','9383db9474ca91b27f8390bb22d35b4e66d954c37c61b09ec5cd9fad2db6d2e9','null','repair by replay:replies.json: Accumulate in float32 instead of float16','9b35a2f945892588','passed','null','null',NULL,NULL,'','cpu','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2","python":"3.12.1","torch":"2.11.0+cu130","triton":"3.6.0","numpy":"2.5.5"}',0.0,1.79819753073661661151e+09);
INSERT INTO "candidates" VALUES(3,'20261225-111854-1916ef','c22ff7a640736083','a3b06467793835d102f759bd5c3e6c8b2302f1f576389ac18199676ae5d226ea','{"$":"Schedule","values":{"BLOCK":128,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','translation',NULL,'failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753503038477901e+09);
INSERT INTO "candidates" VALUES(4,'20261225-111854-1916ef','4f88d9c4cd0cec36','053c37b1edc10b2f982dc7374bd324fd97048aab0b4c1a6954e2cf95393f3d09','{"$":"Schedule","values":{"BLOCK":128,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','num_stages 3 -> 2','c22ff7a640736083','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753504326462745e+09);
INSERT INTO "candidates" VALUES(5,'20261225-111854-1916ef','b7aa18a3974f247b','d00fa0867ff5dc54ed908c81c6eb52b76cab2e154e013025b22dbacf92527de0','{"$":"Schedule","values":{"BLOCK":128,"num_stages":1},"addressing":"blocks","wide_integers":false,"gradients":true}','num_stages 2 -> 1','4f88d9c4cd0cec36','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753505731320377e+09);
INSERT INTO "candidates" VALUES(6,'20261225-111854-1916ef','299b60d2e35d254b','e2c206c954d0e9b1b94e0617db8e14dd741146f55059e51665d1c676bb82fe5a','{"$":"Schedule","values":{"BLOCK":64,"num_stages":1},"addressing":"blocks","wide_integers":false,"gradients":true}','BLOCK 128 -> 64','b7aa18a3974f247b','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,256,'','','{}',0.0,1.79819753506928873059e+09);
INSERT INTO "candidates" VALUES(7,'20261225-111854-1916ef','ad3b182037390407','83fa5e3783b7edfaa2adb12a21c2cf6e52dc4d06cc5c6356134c2d03d3e501a3','{"$":"Schedule","values":{"BLOCK":128,"num_stages":3},"addressing":"flat","wide_integers":true,"gradients":true}','fresh translation',NULL,'failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753508153390886e+09);
INSERT INTO "candidates" VALUES(8,'20261225-111854-1916ef','b189f1162000e852','7a7767efb345c46629ea1c61d863262ce64d2a84212616b4fa789f2fdbe3d903','{"$":"Schedule","values":{"BLOCK":128,"num_stages":2},"addressing":"flat","wide_integers":true,"gradients":true}','num_stages 3 -> 2','ad3b182037390407','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753509389281269e+09);
INSERT INTO "candidates" VALUES(9,'20261225-111854-1916ef','603b6d15b3b48de2','9c0db72c89d6d80b88136b033dbb94733aa79bda673ce74690d0de594d67c76e','{"$":"Schedule","values":{"BLOCK":128,"num_stages":1},"addressing":"flat","wide_integers":true,"gradients":true}','num_stages 2 -> 1','b189f1162000e852','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,512,'','','{}',0.0,1.79819753510633015625e+09);
INSERT INTO "candidates" VALUES(10,'20261225-111854-1916ef','076623bd790346d3','76d8146ee9ce0085048237b02387512957ac8ff0bd66cb0e95a97d702c5c1de6','{"$":"Schedule","values":{"BLOCK":64,"num_stages":1},"addressing":"flat","wide_integers":true,"gradients":true}','BLOCK 128 -> 64','603b6d15b3b48de2','failed','{"$":"Failure","step":"compile","kind":"on_chip_memory","message":"scripted","file":null,"line":null,"evidence":{}}','null',NULL,256,'','','{}',0.0,1.79819753511908769607e+09);
INSERT INTO "candidates" VALUES(11,'20261225-111854-1916ef','b7b5e8d7fc3f3c62','c94cd49d464406d178445069251fc09a8716bcab9830b68e3fe1e41c99810e92','{"$":"Schedule","values":{"BLOCK":128,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','translation',NULL,'verified','null','{"$":"Measurement","sha256":"c94cd49d464406d178445069251fc09a8716bcab9830b68e3fe1e41c99810e92","device":"NVIDIA H100","port":{"$":"Timing","median_ms":2.06,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":0.7281553398058253,"roofline":null,"source_configs":{}}',2.06,512,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',3.25647300002174233668e-03,1.79819753513462853434e+09);
INSERT INTO "candidates" VALUES(12,'20261225-111854-1916ef','14ef702e46f4dec3','0dc40007f543e5170e3cf47800a2a74f57df8fda56917a22f1d8f20a04e169ce','{"$":"Schedule","values":{"BLOCK":16,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'verified','null','{"$":"Measurement","sha256":"0dc40007f543e5170e3cf47800a2a74f57df8fda56917a22f1d8f20a04e169ce","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.26,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.1904761904761905,"roofline":null,"source_configs":{}}',1.26,64,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',5.06510600001774946576e-03,1.79819753516049885746e+09);
INSERT INTO "candidates" VALUES(13,'20261225-111854-1916ef','0a71d5da3272d761','','{"$":"Schedule","values":{"BLOCK":128,"num_stages":4},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate c22ff7a640736083 overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,512,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',9.27154999999402207322e-04,1.79819753516410470008e+09);
INSERT INTO "candidates" VALUES(14,'20261225-111854-1916ef','7ad9deb2fb068902','614c3bd023d6777d8c7c72e0320e3b7d20621ac24e9bfd968fd3df18ee5dc5d7','{"$":"Schedule","values":{"BLOCK":16,"num_stages":4},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','14ef702e46f4dec3','timed','null','{"$":"Measurement","sha256":"614c3bd023d6777d8c7c72e0320e3b7d20621ac24e9bfd968fd3df18ee5dc5d7","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.3599999999999999,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.1029411764705883,"roofline":null,"source_configs":{}}',1.35999999999999987565e+00,64,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',3.02098600002409511944e-03,1.79819753516676425928e+09);
INSERT INTO "candidates" VALUES(15,'20261225-111854-1916ef','e2f16a52bc1ab4ce','d05296a943d63efadcac214489eb32b4a5e3b8864af0dd0876b9f78b262cf0d4','{"$":"Schedule","values":{"BLOCK":16,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','14ef702e46f4dec3','verified','null','{"$":"Measurement","sha256":"d05296a943d63efadcac214489eb32b4a5e3b8864af0dd0876b9f78b262cf0d4","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.16,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.293103448275862,"roofline":null,"source_configs":{}}',1.16,64,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',5.05190899997387532494e-03,1.79819753516902756688e+09);
INSERT INTO "candidates" VALUES(16,'20261225-111854-1916ef','7eb458463384c82e','68f75531817476db566100bbc0703b66490787b54543c3e890bf9bcf0ee24e1a','{"$":"Schedule","values":{"BLOCK":32,"num_stages":1},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','e2f16a52bc1ab4ce','verified','null','{"$":"Measurement","sha256":"68f75531817476db566100bbc0703b66490787b54543c3e890bf9bcf0ee24e1a","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.1,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.3636363636363635,"roofline":null,"source_configs":{}}',1.1,128,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',4.99579999996058177202e-03,1.79819753517312526706e+09);
INSERT INTO "candidates" VALUES(17,'20261225-111854-1916ef','abf18aa52b050c61','d8129e1e864f79034deb053e8198e45da59c953e78fc8e726c1412e6fa7011e2','{"$":"Schedule","values":{"BLOCK":16,"num_stages":1},"addressing":"blocks","wide_integers":false,"gradients":true}','tiling','7eb458463384c82e','timed','null','{"$":"Measurement","sha256":"d8129e1e864f79034deb053e8198e45da59c953e78fc8e726c1412e6fa7011e2","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.26,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.1904761904761905,"roofline":null,"source_configs":{}}',1.26,64,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',0.00225930000004837,1.79819753517752289775e+09);
INSERT INTO "candidates" VALUES(18,'20261225-111854-1916ef','8479c2cdc4c2e55a','','{"$":"Schedule","values":{"BLOCK":256,"num_stages":1},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate b7aa18a3974f247b overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,1024,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',1.09577899996793348691e-03,1.79819753517896771437e+09);
INSERT INTO "candidates" VALUES(19,'20261225-111854-1916ef','19cebc4116b76062','c8e1548606fe15f21397b6c92f65fd44c9163cccc5fa8f31b9347508565a029d','{"$":"Schedule","values":{"BLOCK":32,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','7eb458463384c82e','verified','null','{"$":"Measurement","sha256":"c8e1548606fe15f21397b6c92f65fd44c9163cccc5fa8f31b9347508565a029d","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.0,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.5,"roofline":null,"source_configs":{}}',1.0,128,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',5.06709000001137610524e-03,1.79819753518074250224e+09);
INSERT INTO "candidates" VALUES(20,'20261225-111854-1916ef','08fc5f61f9062c8d','','{"$":"Schedule","values":{"BLOCK":64,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate 299b60d2e35d254b overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,256,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',9.341049999989081698e-04,1.79819753518415236469e+09);
INSERT INTO "candidates" VALUES(21,'20261225-111854-1916ef','61a07daaa4229189','','{"$":"Schedule","values":{"BLOCK":64,"num_stages":4},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate 299b60d2e35d254b overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,256,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',9.95310999996945611201e-04,1.79819753518515348432e+09);
INSERT INTO "candidates" VALUES(22,'20261225-111854-1916ef','4f64da4ff250b8c4','af5409e2505c8ca1d20379c4b544e72824facba508285df22de86d7557e5f99f','{"$":"Schedule","values":{"BLOCK":32,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','19cebc4116b76062','timed','null','{"$":"Measurement","sha256":"af5409e2505c8ca1d20379c4b544e72824facba508285df22de86d7557e5f99f","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.1,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.3636363636363635,"roofline":null,"source_configs":{}}',1.1,128,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',2.15334699998948053689e-03,1.79819753518688178065e+09);
INSERT INTO "candidates" VALUES(23,'20261225-111854-1916ef','76bfd033604e4cb7','61145a8f2ed89d43bacc2795f41f06e883712ac658ec592a648e27d356981c2f','{"$":"Schedule","values":{"BLOCK":32,"num_stages":4},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','19cebc4116b76062','timed','null','{"$":"Measurement","sha256":"61145a8f2ed89d43bacc2795f41f06e883712ac658ec592a648e27d356981c2f","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.2,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.25,"roofline":null,"source_configs":{}}',1.2,128,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',2.26262099999985366594e-03,1.79819753518915653222e+09);
INSERT INTO "candidates" VALUES(24,'20261225-111854-1916ef','6a8c188e0d487e40','','{"$":"Schedule","values":{"BLOCK":64,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','tiling','19cebc4116b76062','pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate 299b60d2e35d254b overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,256,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',1.87159300003258977085e-03,1.79819753519143056864e+09);
INSERT INTO "candidates" VALUES(25,'20261225-111854-1916ef','b925e7d090e574d5','','{"$":"Schedule","values":{"BLOCK":256,"num_stages":3},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','19cebc4116b76062','pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate c22ff7a640736083 overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,1024,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',2.12609799996243964415e-03,1.79819753519355893136e+09);
INSERT INTO "candidates" VALUES(26,'20261225-111854-1916ef','958231c4c1333a08','','{"$":"Schedule","values":{"BLOCK":256,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','tiling','19cebc4116b76062','pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate 4f88d9c4cd0cec36 overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,1024,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',2.09924699998964570113e-03,1.7981975351956567764e+09);
INSERT INTO "candidates" VALUES(27,'20261225-111854-1916ef','95f5af5c5f79828b','','{"$":"Schedule","values":{"BLOCK":256,"num_stages":4},"addressing":"blocks","wide_integers":false,"gradients":true}','random',NULL,'pruned','{"$":"Failure","step":"evolve","kind":"on_chip_memory","message":"candidate c22ff7a640736083 overflowed, and this one is only larger","file":null,"line":null,"evidence":{}}','null',NULL,1024,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',2.41798400003290225868e-03,1.79819753519808459276e+09);
CREATE TABLE island_candidates (
            id INTEGER PRIMARY KEY,
            run_id TEXT NOT NULL REFERENCES runs (id),
            island INTEGER NOT NULL,
            key TEXT NOT NULL,
            sha256 TEXT NOT NULL,
            schedule TEXT NOT NULL,
            mutation TEXT NOT NULL,
            parent TEXT,
            verdict TEXT NOT NULL,
            failure TEXT NOT NULL,
            measurement TEXT NOT NULL,
            latency_ms REAL,
            tile_volume INTEGER,
            cell TEXT NOT NULL,
            device TEXT NOT NULL,
            versions TEXT NOT NULL,
            seconds REAL NOT NULL,
            created REAL NOT NULL,
            UNIQUE (run_id, island, key)
        );
INSERT INTO "island_candidates" VALUES(1,'20261225-111854-1916ef',1,'19cebc4116b76062','c8e1548606fe15f21397b6c92f65fd44c9163cccc5fa8f31b9347508565a029d','{"$":"Schedule","values":{"BLOCK":32,"num_stages":2},"addressing":"blocks","wide_integers":false,"gradients":true}','pipelining','7eb458463384c82e','verified','null','{"$":"Measurement","sha256":"c8e1548606fe15f21397b6c92f65fd44c9163cccc5fa8f31b9347508565a029d","device":"NVIDIA H100","port":{"$":"Timing","median_ms":1.0,"spread":0.0,"rounds":8},"source":{"$":"Timing","median_ms":1.5,"spread":0.0,"rounds":8},"speedup":1.5,"roofline":null,"source_configs":{}}',1.0,128,'<=1KiB','NVIDIA H100','{"max-evol":"0.1.0","jax":"0.11.2","jaxlib":"0.11.2"}',5.06709000001137610524e-03,1.79819753518074250224e+09);
CREATE TABLE modules (sha256 TEXT PRIMARY KEY, code TEXT NOT NULL);
INSERT INTO "modules" VALUES('494c59ef7f03f8924bb2a133423b903751d9d8349351b67ed448c38481400939','"""Tiled matrix product."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TILE = 32


def matmul_kernel(a_ref, b_ref, c_ref):
    def step(k, acc):
        depth = pl.ds(k * TILE, TILE)
        a, b = a_ref[:, depth], b_ref[depth, :]
        return acc + jnp.dot(a, b, precision="highest").astype(acc.dtype)

    start = jnp.zeros((TILE, TILE), jnp.float16)
    acc = jax.lax.fori_loop(0, a_ref.shape[1] // TILE, step, start)
    c_ref[...] = acc.astype(c_ref.dtype)


def pad(x):
    return jnp.pad(x, [(0, -size % TILE) for size in x.shape])


def matmul(a, b):
    m, n = a.shape[0], b.shape[1]
    a, b = pad(a), pad(b)
    c = pl.pallas_call(
        matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), jnp.float32),
        grid=(a.shape[0] // TILE, b.shape[1] // TILE),
        in_specs=[
            pl.BlockSpec((TILE, a.shape[1]), lambda i, j: (i, 0)),
            pl.BlockSpec((b.shape[0], TILE), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((TILE, TILE), lambda i, j: (i, j)),
        interpret=jax.default_backend() == "cpu",
    )(a, b)
    return c[:m, :n]
');
INSERT INTO "modules" VALUES('9383db9474ca91b27f8390bb22d35b4e66d954c37c61b09ec5cd9fad2db6d2e9','"""Tiled matrix product."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TILE = 32


def matmul_kernel(a_ref, b_ref, c_ref):
    def step(k, acc):
        depth = pl.ds(k * TILE, TILE)
        a, b = a_ref[:, depth], b_ref[depth, :]
        return acc + jnp.dot(a, b, precision="highest").astype(acc.dtype)

    start = jnp.zeros((TILE, TILE), jnp.float32)
    acc = jax.lax.fori_loop(0, a_ref.shape[1] // TILE, step, start)
    c_ref[...] = acc.astype(c_ref.dtype)


def pad(x):
    return jnp.pad(x, [(0, -size % TILE) for size in x.shape])


def matmul(a, b):
    m, n = a.shape[0], b.shape[1]
    a, b = pad(a), pad(b)
    c = pl.pallas_call(
        matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), jnp.float32),
        grid=(a.shape[0] // TILE, b.shape[1] // TILE),
        in_specs=[
            pl.BlockSpec((TILE, a.shape[1]), lambda i, j: (i, 0)),
            pl.BlockSpec((b.shape[0], TILE), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((TILE, TILE), lambda i, j: (i, j)),
        interpret=jax.default_backend() == "cpu",
    )(a, b)
    return c[:m, :n]
');
INSERT INTO "modules" VALUES('a3b06467793835d102f759bd5c3e6c8b2302f1f576389ac18199676ae5d226ea','SETTINGS = {''target'': ''gpu'', ''addressing'': ''blocks'', ''BLOCK'': 128, ''num_stages'': 3, ''wide'': False}
');
INSERT INTO "modules" VALUES('053c37b1edc10b2f982dc7374bd324fd97048aab0b4c1a6954e2cf95393f3d09','SETTINGS = {''target'': ''gpu'', ''addressing'': ''blocks'', ''BLOCK'': 128, ''num_stages'': 2, ''wide'': False}
');
INSERT INTO "modules" VALUES('d00fa0867ff5dc54ed908c81c6eb52b76cab2e154e013025b22dbacf92527de0','SETTINGS = {''target'': ''gpu'', ''addressing'': ''blocks'', ''BLOCK'': 128, ''num_stages'': 1, ''wide'': False}
');
INSERT INTO "modules" VALUES('e2c206c954d0e9b1b94e0617db8e14dd741146f55059e51665d1c676bb82fe5a','SETTINGS = {''target'': ''gpu'', ''addressing'': ''blocks'', ''BLOCK'': 64, ''num_stages'': 1, ''wide'': False}
');
INSERT INTO "modules" VALUES('83fa5e3783b7edfaa2adb12a21c2cf6e52dc4d06cc5c6356134c2d03d3e501a3','SETTINGS = {''target'': ''gpu'', ''addressing'': ''flat'', ''BLOCK'': 128, ''num_stages'': 3, ''wide'': True}
');
INSERT INTO "modules" VALUES('7a7767efb345c46629ea1c61d863262ce64d2a84212616b4fa789f2fdbe3d903','SETTINGS = {''target'': ''gpu'', ''addressing'': ''flat'', ''BLOCK'': 128, ''num_stages'': 2, ''wide'': True}
');
INSERT INTO "modules" VALUES('9c0db72c89d6d80b88136b033dbb94733aa79bda673ce74690d0de594d67c76e','SETTINGS = {''target'': ''gpu'', ''addressing'': ''flat'', ''BLOCK'': 128, ''num_stages'': 1, ''wide'': True}
');
INSERT INTO "modules" VALUES('76d8146ee9ce0085048237b02387512957ac8ff0bd66cb0e95a97d702c5c1de6','SETTINGS = {''target'': ''gpu'', ''addressing'': ''flat'', ''BLOCK'': 64, ''num_stages'': 1, ''wide'': True}
');
INSERT INTO "modules" VALUES('c94cd49d464406d178445069251fc09a8716bcab9830b68e3fe1e41c99810e92','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 128, ''num_stages'': 3, ''wide'': False}
');
INSERT INTO "modules" VALUES('0dc40007f543e5170e3cf47800a2a74f57df8fda56917a22f1d8f20a04e169ce','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 16, ''num_stages'': 3, ''wide'': False}
');
INSERT INTO "modules" VALUES('614c3bd023d6777d8c7c72e0320e3b7d20621ac24e9bfd968fd3df18ee5dc5d7','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 16, ''num_stages'': 4, ''wide'': False}
');
INSERT INTO "modules" VALUES('d05296a943d63efadcac214489eb32b4a5e3b8864af0dd0876b9f78b262cf0d4','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 16, ''num_stages'': 2, ''wide'': False}
');
INSERT INTO "modules" VALUES('68f75531817476db566100bbc0703b66490787b54543c3e890bf9bcf0ee24e1a','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 32, ''num_stages'': 1, ''wide'': False}
');
INSERT INTO "modules" VALUES('d8129e1e864f79034deb053e8198e45da59c953e78fc8e726c1412e6fa7011e2','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 16, ''num_stages'': 1, ''wide'': False}
');
INSERT INTO "modules" VALUES('c8e1548606fe15f21397b6c92f65fd44c9163cccc5fa8f31b9347508565a029d','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 32, ''num_stages'': 2, ''wide'': False}
');
INSERT INTO "modules" VALUES('af5409e2505c8ca1d20379c4b544e72824facba508285df22de86d7557e5f99f','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 32, ''num_stages'': 3, ''wide'': False}
');
INSERT INTO "modules" VALUES('61145a8f2ed89d43bacc2795f41f06e883712ac658ec592a648e27d356981c2f','SETTINGS = {''target'': ''gpu-triton'', ''addressing'': ''blocks'', ''BLOCK'': 32, ''num_stages'': 4, ''wide'': False}
');
CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            source TEXT NOT NULL,
            name TEXT NOT NULL,
            digest TEXT NOT NULL,
            target TEXT NOT NULL,
            status TEXT NOT NULL,
            best TEXT,
            started REAL NOT NULL
        );
INSERT INTO "runs" VALUES('20261225-111844-130703','matmul.py','matmul','0dc230ee32cbc3ce261dd854f43940cb81b0ab8708e6dab92f7363e852c89416','gpu-triton','running',NULL,1.79819752608081459997e+09);
INSERT INTO "runs" VALUES('20261225-111854-1916ef','@ROOT@/scale.py','scale','digest','gpu-triton','verified','19cebc4116b76062',1.79819753501792049411e+09);
CREATE INDEX runs_by_kernel ON runs (digest, target);
CREATE INDEX runs_by_age ON runs (started);
CREATE INDEX candidates_in_order ON candidates (run_id, id);
CREATE INDEX candidates_by_rank ON candidates (run_id, latency_ms, tile_volume, device)
           WHERE verdict IN ('ranked', 'verified');
COMMIT;
PRAGMA application_id = 1297630550;
PRAGMA user_version = 2;
