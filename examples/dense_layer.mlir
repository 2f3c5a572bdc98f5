// forerun predict examples/dense_layer.mlir --device cpu --target x86-64-v3
func.func @main(%x: tensor<67x131xf32>, %w: tensor<131x45xf32>) -> tensor<67x45xf32> {
  %0 = stablehlo.dot %x, %w : (tensor<67x131xf32>, tensor<131x45xf32>) -> tensor<67x45xf32>
  %1 = stablehlo.tanh %0 : tensor<67x45xf32>
  return %1 : tensor<67x45xf32>
}
