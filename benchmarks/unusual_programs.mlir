// aff_if
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>, %C: memref<128x128xf32>) {
  affine.for %i = 0 to 128 {
    affine.for %j = 0 to 128 {
      affine.for %k = 0 to 128 {
        affine.if affine_set<(d0, d1) : (d0 - d1 == 0)>(%i, %j) {
          %a = affine.load %A[%i, %k] : memref<128x128xf32>
          %b = affine.load %B[%k, %j] : memref<128x128xf32>
          %c = affine.load %C[%i, %j] : memref<128x128xf32>
          %p = arith.mulf %a, %b : f32
          %s = arith.addf %c, %p : f32
          affine.store %s, %C[%i, %j] : memref<128x128xf32>
        }
      }
    }
  }
  return
}
// -----
// aff_local
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>) {
  %T = memref.alloc() : memref<128x128xf32>
  affine.for %i = 0 to 128 { affine.for %j = 0 to 128 {
      %a = affine.load %A[%i, %j] : memref<128x128xf32>
      affine.store %a, %T[%j, %i] : memref<128x128xf32>
    } }
  memref.copy %T, %B : memref<128x128xf32> to memref<128x128xf32>
  memref.dealloc %T : memref<128x128xf32>
  return
}
// -----
// aff_seidel
func.func @main(%A: memref<128x128xf32>) {
  %t3 = arith.constant 3.0 : f32
  affine.for %t = 0 to 10 { affine.for %i = 1 to 127 { affine.for %j = 1 to 127 {
        %a = affine.load %A[%i, %j - 1] : memref<128x128xf32>
        %b = affine.load %A[%i, %j] : memref<128x128xf32>
        %c = affine.load %A[%i, %j + 1] : memref<128x128xf32>
        %s = arith.addf %a, %b : f32
        %u = arith.addf %s, %c : f32
        %d = arith.divf %u, %t3 : f32
        affine.store %d, %A[%i, %j] : memref<128x128xf32>
      } } }
  return
}
// -----
// aff_small
func.func @main(%A: memref<8x8xf32>, %B: memref<8x8xf32>, %C: memref<8x8xf32>) {
  affine.for %i = 0 to 8 {
    affine.for %j = 0 to 8 {
      affine.for %k = 0 to 8 {
        %a = affine.load %A[%i, %k] : memref<8x8xf32>
        %b = affine.load %B[%k, %j] : memref<8x8xf32>
        %c = affine.load %C[%i, %j] : memref<8x8xf32>
        %p = arith.mulf %a, %b : f32
        %s = arith.addf %c, %p : f32
        affine.store %s, %C[%i, %j] : memref<8x8xf32>
      }
    }
  }
  return
}
// -----
// aff_syrk
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>, %C: memref<128x128xf32>) {
  affine.for %i = 0 to 128 {
    affine.for %j = 0 to affine_map<(d0) -> (d0)>(%i) {
      affine.for %k = 0 to affine_map<(d0) -> (d0)>(%j) {
        %a = affine.load %A[%i, %k] : memref<128x128xf32>
        %b = affine.load %B[%k, %j] : memref<128x128xf32>
        %c = affine.load %C[%i, %j] : memref<128x128xf32>
        %p = arith.mulf %a, %b : f32
        %s = arith.addf %c, %p : f32
        affine.store %s, %C[%i, %j] : memref<128x128xf32>
      }
    }
  }
  return
}
// -----
// aff_tiled
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>, %C: memref<128x128xf32>) {
  affine.for %ii = 0 to 128 step 32 {
    affine.for %jj = 0 to 128 step 32 {
      affine.for %kk = 0 to 128 step 32 {
        affine.for %i = affine_map<(d0) -> (d0)>(%ii) to affine_map<(d0) -> (d0 + 32)>(%ii) {
          affine.for %j = affine_map<(d0) -> (d0)>(%jj) to affine_map<(d0) -> (d0 + 32)>(%jj) {
            affine.for %k = affine_map<(d0) -> (d0)>(%kk) to affine_map<(d0) -> (d0 + 32)>(%kk) {
              %a = affine.load %A[%i, %k] : memref<128x128xf32>
              %b = affine.load %B[%k, %j] : memref<128x128xf32>
              %c = affine.load %C[%i, %j] : memref<128x128xf32>
              %p = arith.mulf %a, %b : f32
              %s = arith.addf %c, %p : f32
              affine.store %s, %C[%i, %j] : memref<128x128xf32>
            }
          }
        }
      }
    }
  }
  return
}
// -----
// aff_vec
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>) {
  affine.for %i = 0 to 128 { affine.for %j = 0 to 128 step 8 {
      %a = affine.vector_load %A[%i, %j] : memref<128x128xf32>, vector<8xf32>
      %e = math.exp %a : vector<8xf32>
      affine.vector_store %e, %B[%i, %j] : memref<128x128xf32>, vector<8xf32>
    } }
  return
}
// -----
// bmm_f16_f32
func.func @main(%a: tensor<4x64x64xf16>, %b: tensor<4x64x64xf16>) -> tensor<4x64x64xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<4x64x64xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<4x64x64xf32>) -> tensor<4x64x64xf32>
  %0 = linalg.batch_matmul ins(%a, %b : tensor<4x64x64xf16>, tensor<4x64x64xf16>) outs(%f : tensor<4x64x64xf32>) -> tensor<4x64x64xf32>
  return %0 : tensor<4x64x64xf32>
}
// -----
// conv2d_plain
func.func @main(%a: tensor<130x130xf32>, %b: tensor<3x3xf32>) -> tensor<128x128xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<128x128xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<128x128xf32>) -> tensor<128x128xf32>
  %0 = linalg.conv_2d ins(%a, %b : tensor<130x130xf32>, tensor<3x3xf32>) outs(%f : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %0 : tensor<128x128xf32>
}
// -----
// conv3d
func.func @main(%a: tensor<1x10x10x10x8xf32>, %b: tensor<3x3x3x8x16xf32>) -> tensor<1x8x8x8x16xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<1x8x8x8x16xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<1x8x8x8x16xf32>) -> tensor<1x8x8x8x16xf32>
  %0 = linalg.conv_3d_ndhwc_dhwcf ins(%a, %b : tensor<1x10x10x10x8xf32>, tensor<3x3x3x8x16xf32>) outs(%f : tensor<1x8x8x8x16xf32>) -> tensor<1x8x8x8x16xf32>
  return %0 : tensor<1x8x8x8x16xf32>
}
// -----
// conv_f16_f32
func.func @main(%a: tensor<1x18x18x16xf16>, %b: tensor<3x3x16x32xf16>) -> tensor<1x16x16x32xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<1x16x16x32xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<1x16x16x32xf32>) -> tensor<1x16x16x32xf32>
  %0 = linalg.conv_2d_nhwc_hwcf ins(%a, %b : tensor<1x18x18x16xf16>, tensor<3x3x16x32xf16>) outs(%f : tensor<1x16x16x32xf32>) -> tensor<1x16x16x32xf32>
  return %0 : tensor<1x16x16x32xf32>
}
// -----
// dot
func.func @main(%a: tensor<100000xf32>, %b: tensor<100000xf32>) -> tensor<f32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<f32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<f32>) -> tensor<f32>
  %0 = linalg.dot ins(%a, %b : tensor<100000xf32>, tensor<100000xf32>) outs(%f : tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
// -----
// stablehlo_adam
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%p: tensor<256x256xf32>, %g: tensor<256x256xf32>, %m: tensor<256x256xf32>, %v: tensor<256x256xf32>) -> (tensor<256x256xf32>, tensor<256x256xf32>, tensor<256x256xf32> {jax.result_info = "result"}) {
    %b = stablehlo.constant dense<0.9> : tensor<256x256xf32>
    %0 = stablehlo.multiply %m, %b : tensor<256x256xf32>
    %1 = stablehlo.add %0, %g : tensor<256x256xf32>
    %2 = stablehlo.multiply %g, %g : tensor<256x256xf32>
    %3 = stablehlo.multiply %v, %b : tensor<256x256xf32>
    %4 = stablehlo.add %2, %3 : tensor<256x256xf32>
    %5 = stablehlo.sqrt %4 : tensor<256x256xf32>
    %6 = stablehlo.divide %1, %5 : tensor<256x256xf32>
    %7 = stablehlo.subtract %p, %6 : tensor<256x256xf32>
    return %7, %1, %4 : tensor<256x256xf32>, tensor<256x256xf32>, tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_bf16_pref
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<128x128xbf16>, %w: tensor<128x128xbf16>) -> (tensor<128x128xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<128x128xbf16>, tensor<128x128xbf16>) -> tensor<128x128xf32>
    return %0 : tensor<128x128xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_cbrt
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.cbrt %x : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_complex
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<128x128xf32>, %y: tensor<128x128xf32>) -> (tensor<128x128xf32> {jax.result_info = "result"}) {
    %c = stablehlo.complex %x, %y : tensor<128x128xcomplex<f32>>
    %0 = stablehlo.dot_general %c, %c, contracting_dims = [1] x [0] : (tensor<128x128xcomplex<f32>>, tensor<128x128xcomplex<f32>>) -> tensor<128x128xcomplex<f32>>
    %1 = stablehlo.abs %0 : (tensor<128x128xcomplex<f32>>) -> tensor<128x128xf32>
    return %1 : tensor<128x128xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_conv1d
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<1x256x32xf32>, %k: tensor<3x32x64xf32>) -> (tensor<1x254x64xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x256x32xf32>, tensor<3x32x64xf32>) -> tensor<1x254x64xf32>
    return %0 : tensor<1x254x64xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_cumsum
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<4096xf32>) -> (tensor<4096xf32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = "stablehlo.reduce_window"(%x, %c) <{padding = dense<[[4095, 0]]> : tensor<1x2xi64>, window_dimensions = array<i64: 4096>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %s : tensor<f32>
    }) : (tensor<4096xf32>, tensor<f32>) -> tensor<4096xf32>
    return %0 : tensor<4096xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_deconv
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<1x14x14x16xf32>, %k: tensor<4x4x16x16xf32>) -> (tensor<1x28x28x16xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[2, 2], [2, 2]], lhs_dilate = [2, 2], rhs_dilate = [1, 1]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x14x14x16xf32>, tensor<4x4x16x16xf32>) -> tensor<1x28x28x16xf32>
    return %0 : tensor<1x28x28x16xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_dequant
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<32x128xf32>, %w: tensor<128x128xi8>, %s: tensor<128xf32>) -> (tensor<32x128xf32> {jax.result_info = "result"}) {
    %c = stablehlo.convert %w : (tensor<128x128xi8>) -> tensor<128x128xf32>
    %b = stablehlo.broadcast_in_dim %s, dims = [1] : (tensor<128xf32>) -> tensor<128x128xf32>
    %m = stablehlo.multiply %c, %b : tensor<128x128xf32>
    %0 = stablehlo.dot_general %x, %m, contracting_dims = [1] x [0] : (tensor<32x128xf32>, tensor<128x128xf32>) -> tensor<32x128xf32>
    return %0 : tensor<32x128xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_dilated
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<1x28x28x16xf32>, %k: tensor<3x3x16x32xf32>) -> (tensor<1x28x28x32xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[2, 2], [2, 2]], lhs_dilate = [1, 1], rhs_dilate = [2, 2]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x28x28x16xf32>, tensor<3x3x16x32xf32>) -> tensor<1x28x28x32xf32>
    return %0 : tensor<1x28x28x32xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_einsum
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%q: tensor<2x64x4x32xf32>, %k: tensor<2x64x4x32xf32>) -> (tensor<2x4x64x64xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dot_general %q, %k, batching_dims = [0, 2] x [0, 2], contracting_dims = [3] x [3] : (tensor<2x64x4x32xf32>, tensor<2x64x4x32xf32>) -> tensor<2x4x64x64xf32>
    return %0 : tensor<2x4x64x64xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_erfinv
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = chlo.erf_inv %x : tensor<256x256xf32> -> tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_fori1000
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<32x128xf32>, %w: tensor<128x128xf32>) -> (tensor<32x128xf32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0:2 = stablehlo.while(%i = %c, %h = %x) : tensor<i32>, tensor<32x128xf32>
    cond {
      %n = stablehlo.constant dense<1000> : tensor<i32>
      %p = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %p : tensor<i1>
    } do {
      %o = stablehlo.constant dense<1> : tensor<i32>
      %j = stablehlo.add %i, %o : tensor<i32>
      %d = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (tensor<32x128xf32>, tensor<128x128xf32>) -> tensor<32x128xf32>
      %t = stablehlo.tanh %d : tensor<32x128xf32>
      stablehlo.return %j, %t : tensor<i32>, tensor<32x128xf32>
    }
    return %0#1 : tensor<32x128xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_fori5
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<32x128xf32>, %w: tensor<128x128xf32>) -> (tensor<32x128xf32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0:2 = stablehlo.while(%i = %c, %h = %x) : tensor<i32>, tensor<32x128xf32>
    cond {
      %n = stablehlo.constant dense<5> : tensor<i32>
      %p = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %p : tensor<i1>
    } do {
      %o = stablehlo.constant dense<1> : tensor<i32>
      %j = stablehlo.add %i, %o : tensor<i32>
      %d = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (tensor<32x128xf32>, tensor<128x128xf32>) -> tensor<32x128xf32>
      %t = stablehlo.tanh %d : tensor<32x128xf32>
      stablehlo.return %j, %t : tensor<i32>, tensor<32x128xf32>
    }
    return %0#1 : tensor<32x128xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_grouped
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<1x28x28x32xf32>, %k: tensor<3x3x8x32xf32>) -> (tensor<1x28x28x32xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[1, 1], [1, 1]], lhs_dilate = [1, 1], rhs_dilate = [1, 1]} {batch_group_count = 1 : i64, feature_group_count = 4 : i64} : (tensor<1x28x28x32xf32>, tensor<3x3x8x32xf32>) -> tensor<1x28x28x32xf32>
    return %0 : tensor<1x28x28x32xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_hash
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xui32>, %y: tensor<256x256xui32>) -> (tensor<256x256xui32> {jax.result_info = "result"}) {
    %s = stablehlo.constant dense<13> : tensor<256x256xui32>
    %t = stablehlo.constant dense<19> : tensor<256x256xui32>
    %a0 = stablehlo.add %x, %y : tensor<256x256xui32>
    %b0 = stablehlo.xor %x, %y : tensor<256x256xui32>
    %a1 = stablehlo.add %a0, %b0 : tensor<256x256xui32>
    %l0 = stablehlo.shift_left %b0, %s : tensor<256x256xui32>
    %r0 = stablehlo.shift_right_logical %b0, %t : tensor<256x256xui32>
    %o0 = stablehlo.or %l0, %r0 : tensor<256x256xui32>
    %b1 = stablehlo.xor %o0, %a1 : tensor<256x256xui32>
    %a2 = stablehlo.add %a1, %b1 : tensor<256x256xui32>
    %l1 = stablehlo.shift_left %b1, %s : tensor<256x256xui32>
    %r1 = stablehlo.shift_right_logical %b1, %t : tensor<256x256xui32>
    %o1 = stablehlo.or %l1, %r1 : tensor<256x256xui32>
    %b2 = stablehlo.xor %o1, %a2 : tensor<256x256xui32>
    %a3 = stablehlo.add %a2, %b2 : tensor<256x256xui32>
    %l2 = stablehlo.shift_left %b2, %s : tensor<256x256xui32>
    %r2 = stablehlo.shift_right_logical %b2, %t : tensor<256x256xui32>
    %o2 = stablehlo.or %l2, %r2 : tensor<256x256xui32>
    %b3 = stablehlo.xor %o2, %a3 : tensor<256x256xui32>
    %a4 = stablehlo.add %a3, %b3 : tensor<256x256xui32>
    %l3 = stablehlo.shift_left %b3, %s : tensor<256x256xui32>
    %r3 = stablehlo.shift_right_logical %b3, %t : tensor<256x256xui32>
    %o3 = stablehlo.or %l3, %r3 : tensor<256x256xui32>
    %b4 = stablehlo.xor %o3, %a4 : tensor<256x256xui32>
    %a5 = stablehlo.add %a4, %b4 : tensor<256x256xui32>
    %l4 = stablehlo.shift_left %b4, %s : tensor<256x256xui32>
    %r4 = stablehlo.shift_right_logical %b4, %t : tensor<256x256xui32>
    %o4 = stablehlo.or %l4, %r4 : tensor<256x256xui32>
    %b5 = stablehlo.xor %o4, %a5 : tensor<256x256xui32>
    %a6 = stablehlo.add %a5, %b5 : tensor<256x256xui32>
    %l5 = stablehlo.shift_left %b5, %s : tensor<256x256xui32>
    %r5 = stablehlo.shift_right_logical %b5, %t : tensor<256x256xui32>
    %o5 = stablehlo.or %l5, %r5 : tensor<256x256xui32>
    %b6 = stablehlo.xor %o5, %a6 : tensor<256x256xui32>
    %a7 = stablehlo.add %a6, %b6 : tensor<256x256xui32>
    %l6 = stablehlo.shift_left %b6, %s : tensor<256x256xui32>
    %r6 = stablehlo.shift_right_logical %b6, %t : tensor<256x256xui32>
    %o6 = stablehlo.or %l6, %r6 : tensor<256x256xui32>
    %b7 = stablehlo.xor %o6, %a7 : tensor<256x256xui32>
    %a8 = stablehlo.add %a7, %b7 : tensor<256x256xui32>
    %l7 = stablehlo.shift_left %b7, %s : tensor<256x256xui32>
    %r7 = stablehlo.shift_right_logical %b7, %t : tensor<256x256xui32>
    %o7 = stablehlo.or %l7, %r7 : tensor<256x256xui32>
    %b8 = stablehlo.xor %o7, %a8 : tensor<256x256xui32>
    %a9 = stablehlo.add %a8, %b8 : tensor<256x256xui32>
    %l8 = stablehlo.shift_left %b8, %s : tensor<256x256xui32>
    %r8 = stablehlo.shift_right_logical %b8, %t : tensor<256x256xui32>
    %o8 = stablehlo.or %l8, %r8 : tensor<256x256xui32>
    %b9 = stablehlo.xor %o8, %a9 : tensor<256x256xui32>
    %a10 = stablehlo.add %a9, %b9 : tensor<256x256xui32>
    %l9 = stablehlo.shift_left %b9, %s : tensor<256x256xui32>
    %r9 = stablehlo.shift_right_logical %b9, %t : tensor<256x256xui32>
    %o9 = stablehlo.or %l9, %r9 : tensor<256x256xui32>
    %b10 = stablehlo.xor %o9, %a10 : tensor<256x256xui32>
    %a11 = stablehlo.add %a10, %b10 : tensor<256x256xui32>
    %l10 = stablehlo.shift_left %b10, %s : tensor<256x256xui32>
    %r10 = stablehlo.shift_right_logical %b10, %t : tensor<256x256xui32>
    %o10 = stablehlo.or %l10, %r10 : tensor<256x256xui32>
    %b11 = stablehlo.xor %o10, %a11 : tensor<256x256xui32>
    %a12 = stablehlo.add %a11, %b11 : tensor<256x256xui32>
    %l11 = stablehlo.shift_left %b11, %s : tensor<256x256xui32>
    %r11 = stablehlo.shift_right_logical %b11, %t : tensor<256x256xui32>
    %o11 = stablehlo.or %l11, %r11 : tensor<256x256xui32>
    %b12 = stablehlo.xor %o11, %a12 : tensor<256x256xui32>
    %a13 = stablehlo.add %a12, %b12 : tensor<256x256xui32>
    %l12 = stablehlo.shift_left %b12, %s : tensor<256x256xui32>
    %r12 = stablehlo.shift_right_logical %b12, %t : tensor<256x256xui32>
    %o12 = stablehlo.or %l12, %r12 : tensor<256x256xui32>
    %b13 = stablehlo.xor %o12, %a13 : tensor<256x256xui32>
    %a14 = stablehlo.add %a13, %b13 : tensor<256x256xui32>
    %l13 = stablehlo.shift_left %b13, %s : tensor<256x256xui32>
    %r13 = stablehlo.shift_right_logical %b13, %t : tensor<256x256xui32>
    %o13 = stablehlo.or %l13, %r13 : tensor<256x256xui32>
    %b14 = stablehlo.xor %o13, %a14 : tensor<256x256xui32>
    %a15 = stablehlo.add %a14, %b14 : tensor<256x256xui32>
    %l14 = stablehlo.shift_left %b14, %s : tensor<256x256xui32>
    %r14 = stablehlo.shift_right_logical %b14, %t : tensor<256x256xui32>
    %o14 = stablehlo.or %l14, %r14 : tensor<256x256xui32>
    %b15 = stablehlo.xor %o14, %a15 : tensor<256x256xui32>
    %a16 = stablehlo.add %a15, %b15 : tensor<256x256xui32>
    %l15 = stablehlo.shift_left %b15, %s : tensor<256x256xui32>
    %r15 = stablehlo.shift_right_logical %b15, %t : tensor<256x256xui32>
    %o15 = stablehlo.or %l15, %r15 : tensor<256x256xui32>
    %b16 = stablehlo.xor %o15, %a16 : tensor<256x256xui32>
    %a17 = stablehlo.add %a16, %b16 : tensor<256x256xui32>
    %l16 = stablehlo.shift_left %b16, %s : tensor<256x256xui32>
    %r16 = stablehlo.shift_right_logical %b16, %t : tensor<256x256xui32>
    %o16 = stablehlo.or %l16, %r16 : tensor<256x256xui32>
    %b17 = stablehlo.xor %o16, %a17 : tensor<256x256xui32>
    %a18 = stablehlo.add %a17, %b17 : tensor<256x256xui32>
    %l17 = stablehlo.shift_left %b17, %s : tensor<256x256xui32>
    %r17 = stablehlo.shift_right_logical %b17, %t : tensor<256x256xui32>
    %o17 = stablehlo.or %l17, %r17 : tensor<256x256xui32>
    %b18 = stablehlo.xor %o17, %a18 : tensor<256x256xui32>
    %a19 = stablehlo.add %a18, %b18 : tensor<256x256xui32>
    %l18 = stablehlo.shift_left %b18, %s : tensor<256x256xui32>
    %r18 = stablehlo.shift_right_logical %b18, %t : tensor<256x256xui32>
    %o18 = stablehlo.or %l18, %r18 : tensor<256x256xui32>
    %b19 = stablehlo.xor %o18, %a19 : tensor<256x256xui32>
    %a20 = stablehlo.add %a19, %b19 : tensor<256x256xui32>
    %l19 = stablehlo.shift_left %b19, %s : tensor<256x256xui32>
    %r19 = stablehlo.shift_right_logical %b19, %t : tensor<256x256xui32>
    %o19 = stablehlo.or %l19, %r19 : tensor<256x256xui32>
    %b20 = stablehlo.xor %o19, %a20 : tensor<256x256xui32>
    return %b20 : tensor<256x256xui32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_kv
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<2048x512xf32>, %u: tensor<1x512xf32>, %i: tensor<i32>) -> (tensor<2048x512xf32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0> : tensor<i32>
    %0 = stablehlo.dynamic_update_slice %x, %u, %i, %c : (tensor<2048x512xf32>, tensor<1x512xf32>, tensor<i32>, tensor<i32>) -> tensor<2048x512xf32>
    return %0 : tensor<2048x512xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_lgamma
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = chlo.lgamma %x : tensor<256x256xf32> -> tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_log_plus_one
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.log_plus_one %x : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_mlp
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<32x128xf32> loc("x"), %w: tensor<128x128xf32>, %b: tensor<128xf32>, %w2: tensor<128x10xf32>) -> (tensor<32x10xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<32x128xf32>, tensor<128x128xf32>) -> tensor<32x128xf32> loc(#loc1)
    %1 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<128xf32>) -> tensor<1x128xf32>
    %2 = stablehlo.broadcast_in_dim %1, dims = [0, 1] : (tensor<1x128xf32>) -> tensor<32x128xf32>
    %3 = stablehlo.add %0, %2 : tensor<32x128xf32>
    %4 = call @relu(%3) : (tensor<32x128xf32>) -> tensor<32x128xf32>
    %5 = stablehlo.dot_general %4, %w2, contracting_dims = [1] x [0] : (tensor<32x128xf32>, tensor<128x10xf32>) -> tensor<32x10xf32>
    return %5 : tensor<32x10xf32>
  } loc(#loc1)
  func.func private @relu(%x: tensor<32x128xf32>) -> tensor<32x128xf32> {
    %c = stablehlo.constant dense<0.0> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<f32>) -> tensor<32x128xf32>
    %1 = stablehlo.maximum %x, %0 : tensor<32x128xf32>
    return %1 : tensor<32x128xf32>
  }
} loc(#loc1)
// -----
// stablehlo_power
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>, %y: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.power %x, %y : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_remainder
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>, %y: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.remainder %x, %y : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_rev
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.reverse %x, dims = [1] : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_sine
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<256x256xf32>) -> (tensor<256x256xf32> {jax.result_info = "result"}) {
    %0 = stablehlo.sine %x : tensor<256x256xf32>
    return %0 : tensor<256x256xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_sort
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<4096xf32>) -> (tensor<4096xf32> {jax.result_info = "result"}) {
    %0 = "stablehlo.sort"(%x) <{dimension = 0 : i64, is_stable = true}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %s = stablehlo.compare LT, %a, %b, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
      stablehlo.return %s : tensor<i1>
    }) : (tensor<4096xf32>) -> tensor<4096xf32>
    return %0 : tensor<4096xf32>
  } loc(#loc1)
} loc(#loc1)
// -----
// stablehlo_sumall
#loc1 = loc("x")
module @jit_f attributes {jax.uses_shape_polymorphism = false, mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<512x512xf32>) -> (tensor<f32> {jax.result_info = "result"}) {
    %c = stablehlo.constant dense<0.0> : tensor<f32>
    %s = stablehlo.multiply %x, %x : tensor<512x512xf32>
    %0 = stablehlo.reduce(%s init: %c) applies stablehlo.add across dimensions = [0, 1] : (tensor<512x512xf32>, tensor<f32>) -> tensor<f32>
    return %0 : tensor<f32>
  } loc(#loc1)
} loc(#loc1)
// -----
// memref_mm
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>, %C: memref<128x128xf32>) {
  linalg.matmul ins(%A, %B : memref<128x128xf32>, memref<128x128xf32>) outs(%C : memref<128x128xf32>)
  return
}
// -----
// mm_bf16_f32
func.func @main(%a: tensor<128x128xbf16>, %b: tensor<128x128xbf16>) -> tensor<128x128xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<128x128xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<128x128xf32>) -> tensor<128x128xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xbf16>, tensor<128x128xbf16>) outs(%f : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %0 : tensor<128x128xf32>
}
// -----
// mm_f16_f16
func.func @main(%a: tensor<128x128xf16>, %b: tensor<128x128xf16>) -> tensor<128x128xf16> {
  %z = arith.constant 0.0 : f16
  %e = tensor.empty() : tensor<128x128xf16>
  %f = linalg.fill ins(%z : f16) outs(%e : tensor<128x128xf16>) -> tensor<128x128xf16>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xf16>, tensor<128x128xf16>) outs(%f : tensor<128x128xf16>) -> tensor<128x128xf16>
  return %0 : tensor<128x128xf16>
}
// -----
// mm_f16_f32
func.func @main(%a: tensor<128x128xf16>, %b: tensor<128x128xf16>) -> tensor<128x128xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<128x128xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<128x128xf32>) -> tensor<128x128xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xf16>, tensor<128x128xf16>) outs(%f : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %0 : tensor<128x128xf32>
}
// -----
// mm_f64
func.func @main(%a: tensor<128x128xf64>, %b: tensor<128x128xf64>) -> tensor<128x128xf64> {
  %z = arith.constant 0.0 : f64
  %e = tensor.empty() : tensor<128x128xf64>
  %f = linalg.fill ins(%z : f64) outs(%e : tensor<128x128xf64>) -> tensor<128x128xf64>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xf64>, tensor<128x128xf64>) outs(%f : tensor<128x128xf64>) -> tensor<128x128xf64>
  return %0 : tensor<128x128xf64>
}
// -----
// mm_i4
func.func @main(%a: tensor<128x128xi16>, %b: tensor<128x128xi16>) -> tensor<128x128xi32> {
  %z = arith.constant 0 : i32
  %e = tensor.empty() : tensor<128x128xi32>
  %f = linalg.fill ins(%z : i32) outs(%e : tensor<128x128xi32>) -> tensor<128x128xi32>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xi16>, tensor<128x128xi16>) outs(%f : tensor<128x128xi32>) -> tensor<128x128xi32>
  return %0 : tensor<128x128xi32>
}
// -----
// mm_i8
func.func @main(%a: tensor<128x128xi8>, %b: tensor<128x128xi8>) -> tensor<128x128xi32> {
  %z = arith.constant 0 : i32
  %e = tensor.empty() : tensor<128x128xi32>
  %f = linalg.fill ins(%z : i32) outs(%e : tensor<128x128xi32>) -> tensor<128x128xi32>
  %0 = linalg.matmul ins(%a, %b : tensor<128x128xi8>, tensor<128x128xi8>) outs(%f : tensor<128x128xi32>) -> tensor<128x128xi32>
  return %0 : tensor<128x128xi32>
}
// -----
// mm_ta
func.func @main(%a: tensor<128x128xf32>, %b: tensor<128x128xf32>) -> tensor<128x128xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<128x128xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<128x128xf32>) -> tensor<128x128xf32>
  %0 = linalg.matmul_transpose_a ins(%a, %b : tensor<128x128xf32>, tensor<128x128xf32>) outs(%f : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %0 : tensor<128x128xf32>
}
// -----
// mmt4d
func.func @main(%a: tensor<16x128x8x1xf32>, %b: tensor<16x128x8x1xf32>) -> tensor<16x16x8x8xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<16x16x8x8xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<16x16x8x8xf32>) -> tensor<16x16x8x8xf32>
  %0 = linalg.mmt4d ins(%a, %b : tensor<16x128x8x1xf32>, tensor<16x128x8x1xf32>) outs(%f : tensor<16x16x8x8xf32>) -> tensor<16x16x8x8xf32>
  return %0 : tensor<16x16x8x8xf32>
}
// -----
// mv_f16_f32
func.func @main(%a: tensor<512x512xf16>, %b: tensor<512xf16>) -> tensor<512xf32> {
  %z = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<512xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<512xf32>) -> tensor<512xf32>
  %0 = linalg.matvec ins(%a, %b : tensor<512x512xf16>, tensor<512xf16>) outs(%f : tensor<512xf32>) -> tensor<512xf32>
  return %0 : tensor<512xf32>
}
// -----
// scf_if
func.func @main(%A: memref<128x128xf32>, %B: memref<128x128xf32>, %C: memref<128x128xf32>) {
  affine.for %i = 0 to 128 {
    affine.for %j = 0 to 128 {
      affine.for %k = 0 to 128 {
        %e = arith.cmpi eq, %i, %j : index
        scf.if %e {
          %a = affine.load %A[%i, %k] : memref<128x128xf32>
          %b = affine.load %B[%k, %j] : memref<128x128xf32>
          %c = affine.load %C[%i, %j] : memref<128x128xf32>
          %p = arith.mulf %a, %b : f32
          %s = arith.addf %c, %p : f32
          affine.store %s, %C[%i, %j] : memref<128x128xf32>
        }
      }
    }
  }
  return
}
// -----
// scf_tiled
func.func @main(%A: tensor<128x128xf32>, %B: tensor<128x128xf32>, %C: tensor<128x128xf32>) -> tensor<128x128xf32> {
  %c0 = arith.constant 0 : index
  %c32 = arith.constant 32 : index
  %c128 = arith.constant 128 : index
  %r = scf.for %i = %c0 to %c128 step %c32 iter_args(%o = %C) -> (tensor<128x128xf32>) {
    %a = tensor.extract_slice %A[%i, 0] [32, 128] [1, 1] : tensor<128x128xf32> to tensor<32x128xf32>
    %c = tensor.extract_slice %o[%i, 0] [32, 128] [1, 1] : tensor<128x128xf32> to tensor<32x128xf32>
    %m = linalg.matmul ins(%a, %B : tensor<32x128xf32>, tensor<128x128xf32>) outs(%c : tensor<32x128xf32>) -> tensor<32x128xf32>
    %n = tensor.insert_slice %m into %o[%i, 0] [32, 128] [1, 1] : tensor<32x128xf32> into tensor<128x128xf32>
    scf.yield %n : tensor<128x128xf32>
  }
  return %r : tensor<128x128xf32>
}
// -----
// tosa_old
func.func @main(%x: tensor<1x32x32x8xf32>, %w: tensor<16x3x3x8xf32>, %b: tensor<16xf32>) -> tensor<1x16x16x16xf32> {
  %0 = tosa.conv2d %x, %w, %b {dilation = array<i64: 1, 1>, pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>} : (tensor<1x32x32x8xf32>, tensor<16x3x3x8xf32>, tensor<16xf32>) -> tensor<1x32x32x16xf32>
  %1 = tosa.clamp %0 {max_fp = 6.0 : f32, max_int = 6 : i64, min_fp = 0.0 : f32, min_int = 0 : i64} : (tensor<1x32x32x16xf32>) -> tensor<1x32x32x16xf32>
  %2 = tosa.max_pool2d %1 {kernel = array<i64: 2, 2>, pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 2, 2>} : (tensor<1x32x32x16xf32>) -> tensor<1x16x16x16xf32>
  return %2 : tensor<1x16x16x16xf32>
}
// -----
// tosa_qmm
func.func @main(%x: tensor<1x64x128xi8>, %w: tensor<1x128x64xi8>) -> tensor<1x64x64xi32> {
  %0 = tosa.matmul %x, %w {quantization_info = #tosa.matmul_quant<a_zp = -128, b_zp = 3>} : (tensor<1x64x128xi8>, tensor<1x128x64xi8>) -> tensor<1x64x64xi32>
  return %0 : tensor<1x64x64xi32>
}
// -----
// tosa_resize
func.func @main(%x: tensor<1x32x32x16xf32>) -> tensor<1x64x64x16xf32> {
  %s = tosa.const_shape {values = dense<[4, 2, 4, 2]> : tensor<4xindex>} : () -> !tosa.shape<4>
  %o = tosa.const_shape {values = dense<[-1, -1]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %b = tosa.const_shape {values = dense<[1, 1]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %0 = tosa.resize %x, %s, %o, %b {mode = "BILINEAR"} : (tensor<1x32x32x16xf32>, !tosa.shape<4>, !tosa.shape<2>, !tosa.shape<2>) -> tensor<1x64x64x16xf32>
  return %0 : tensor<1x64x64x16xf32>
}
