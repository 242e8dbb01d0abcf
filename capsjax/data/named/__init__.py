"""The datasets built from their official files. A new one needs a module and a row here."""

from capsjax.data.named import cifar10, gtsrb, imagewoof, mnist, smallnorb, svhn

DATASETS = {
    dataset.name: dataset
    for dataset in (
        gtsrb.GTSRB,
        gtsrb.GTSRB_FINAL,
        mnist.MNIST,
        mnist.FASHION_MNIST,
        cifar10.CIFAR10,
        svhn.SVHN,
        svhn.SVHN_EXTRA,
        smallnorb.SMALLNORB,
        imagewoof.IMAGEWOOF,
    )
}
